//! Tells by the name of a flag, variable, header or JSON key whether it holds a credential, or a setting.

use crate::data::text::is_among;

/// Matched at the end of a name, so that `apikey` counts.
const SECRET_ENDINGS: &str = "key keys token secret secrets password passwords passwd passphrase authorization \
                              credential credentials cookie cookies";
/// Matched as the last word.
const SECRET_WORDS: &str = "auth oauth authentication bearer jwt pass pat";
/// `tokens` is a count or a list of a model's tokens, except after these.
const SECRET_TOKENS: &str = "api access auth bearer hf oauth refresh secret";
/// Before `token`, these make it a model's token.
const MODEL_TOKENS: &str = "audio begin bos boi cls code decoder end eog eoi eom eos eot fim first forced image last \
                            mask max middle min new next pad padding per prefix reasoning sentinel sep separator skip \
                            special start stop suffix think thinking unk unknown video vision";
/// Before `key`, these make it a label or the name of a field.
const LABEL_KEYS: &str = "affinity cache caching column content dedup extra field group hash idempotency input json \
                          lora message output partition prefix prompt public route routing shard sort text";
/// As the last word, these name a choice, a file or an amount.
const SETTINGS: &str = "algorithm alias backend device devices dir dtype engine executor file format home host image \
                        impl kv len length level m method mode model module name parser path policy port quant quantization \
                        revision routing scheduler size strategy target template tokenizer tokens type";

/// In lower case, from `snake_case`, `kebab-case` or `camelCase`.
fn words_of(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for c in name.chars() {
        if c.is_ascii_uppercase() && spaced.ends_with(|last: char| last.is_ascii_lowercase()) {
            spaced.push(' ');
        }
        spaced.push(if c.is_ascii_alphabetic() { c } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_ascii_lowercase).collect()
}

/// An unknown kind of key or token counts as a secret.
pub fn names_a_secret(name: &str) -> bool {
    let words = words_of(name);
    let mut backwards = words.iter().rev().map(String::as_str);
    let (last, before) = (backwards.next().unwrap_or_default(), backwards.next().unwrap_or_default());
    match last {
        "token" => !is_among(MODEL_TOKENS, before),
        "tokens" => is_among(SECRET_TOKENS, before),
        "key" | "keys" => !is_among(LABEL_KEYS, before),
        _ => is_among(SECRET_WORDS, last) || SECRET_ENDINGS.split_whitespace().any(|end| last.ends_with(end)),
    }
}

pub fn names_a_setting(name: &str) -> bool {
    words_of(name).last().is_some_and(|last| is_among(SETTINGS, last))
}

/// Whether a field within a credential only describes it, as `type` does in `{"type": "bearer", "value": …}`.
pub fn describes_a_secret(name: &str) -> bool {
    is_among("type kind scheme provider region name user username", name)
}
