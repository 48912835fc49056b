//! What the fields of a row are called.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::options::TimeUnit;

/// The names of one thing, with spaces between. Of several that a row has, the first here is used.
pub type Names = &'static str;

pub const MESSAGES: Names = "messages";
pub const DIALOGUE: Names = "conversations conversation";
pub const TURNS: Names = "turns";
pub const TEXT: Names = "prompt text text_input question instruction input inputs query prompts texts \
    user_prompt prompt_text input_text problem contents";
pub const CONTEXT: Names = "context contexts";
pub const DOCUMENTS: Names = "documents passages";
pub const SYSTEM: Names = "system system_prompt instructions system_instruction system_message prefix";
pub const ANSWER: Names = "output response answer completion";
pub const TOOLS: Names = "tools functions function";
pub const TOOL_CHOICE: Names = "tool_choice";
pub const REPLY_FORMAT: Names = "response_format";
pub const INPUT_LENGTH: Names = "input_length context_tokens request_tokens input_tokens prompt_tokens \
    prompt_len input_len prompt_tokens_count input_tokens_count prompt_token_count input_token_count \
    num_prefill_tokens prefill_tokens num_prompt_tokens num_input_tokens prompt_length \
    input_sequence_length isl prompt_eval_count";
pub const OUTPUT_LENGTH: Names = "output_tokens output_length generated_tokens response_tokens \
    completion_tokens expected_output_len output_len output_tokens_count completion_tokens_count \
    output_token_count completion_token_count num_decode_tokens decode_tokens num_output_tokens \
    num_completion_tokens num_generated_tokens expected_output_tokens expected_output_length \
    output_sequence_length osl candidates_token_count eval_count";
/// What was asked for. It counts only where the row does not say how long the answer was.
pub const OUTPUT_LIMIT: Names =
    "max_completion_tokens max_tokens max_output_tokens max_new_tokens num_predict n_predict";
/// The start of the prompt that a cache had.
pub const CACHED: Names = "cached_tokens cache_read_input_tokens cache_read_tokens cached_input_tokens \
    num_cached_tokens cached_content_token_count prefix_len prefix_tokens";
pub const CACHE_WRITTEN: Names = "cache_creation_input_tokens cache_write_input_tokens";
pub const BLOCK_IDS: Names = "hash_ids block_hashes";
pub const BLOCK_SIZE: Names = "block_size";
pub const SESSION: Names = "session_id conversation_id";
pub const CLASS: Names = "class traffic_class";
/// These three may end in a unit, as `timestamp_ms` does.
pub const TIME: Names = "timestamp arrival_time arrived_at arrival arrival_timestamp start_time started_at \
    start_timestamp request_start_time send_time sent_at relative_timestamp created_at created datetime time ts";
pub const END: Names = "end_time ended_at end_timestamp finished_at completed_at";
pub const DELAY: Names = "delay think_time";
/// These two may end in a number, as `image_2` does.
pub const IMAGES: Names = "image images image_url image_urls image_path image_paths image_file image_files \
    image_base64 img";
pub const AUDIO: Names = "audio audios audio_url audio_path audio_file audio_filepath";
pub const VIDEO: Names = "video videos video_url video_path video_file";
/// Objects that hold the request, as in a batch file or a row of the hub's viewer.
pub const BODY: Names = "body payload row request request_body proxy_server_request model_input params";
/// Objects that hold more of a row's fields.
pub const DETAILS: Names = "usage usage_metadata prompt_tokens_details input_tokens_details sampling_params \
    parameters options generation_config extra_body";
/// Above 1, a row is more than one request for one answer.
pub const COPIES: Names = "n best_of candidate_count num_return_sequences num_requests num_model_requests";
/// What changes the load, and no request of ours can carry.
pub const UNSENDABLE: Names = "history chat_history previous_response_id suffix prompt_embeds attachments \
    num_images image_count guided_json guided_regex guided_choice guided_grammar structured_outputs grammar \
    prompt_logprobs observations";
/// Keys under which an object holds a list of rows or of spans.
pub const LISTS: Names = "prompts questions queries data dataset requests rows items records samples examples \
    instances spans child_spans observations resourceSpans batches scopeSpans instrumentationLibrarySpans";

pub const PROMPTS: [Names; 6] = [TEXT, INPUT_LENGTH, MESSAGES, DIALOGUE, TURNS, AUDIO];
pub const LENGTHS: [Names; 3] = [INPUT_LENGTH, OUTPUT_LENGTH, OUTPUT_LIMIT];
pub const EXPECTED: &str = "expected `prompt`, `text`, `messages`, `conversations` or `turns`, or a length such as `input_length` or `ContextTokens`";

/// What a name stands for.
#[derive(Clone, Copy, Default)]
pub struct Meaning {
    /// Empty for a name that is not known.
    pub names: Names,
    /// Its place among them.
    pub rank: usize,
    pub unit: Option<TimeUnit>,
}

/// So that a field costs one look-up, however many names there are.
static MEANINGS: LazyLock<HashMap<Vec<u8>, Meaning>> = LazyLock::new(|| {
    let content = [CONTEXT, DOCUMENTS, SYSTEM, ANSWER, TOOLS, TOOL_CHOICE, REPLY_FORMAT, IMAGES, VIDEO];
    let caching = [CACHED, CACHE_WRITTEN, BLOCK_IDS, BLOCK_SIZE];
    let others = [SESSION, CLASS, TIME, END, DELAY, BODY, DETAILS, COPIES, UNSENDABLE];
    let mut meanings = HashMap::new();
    for names in [&PROMPTS[..], &LENGTHS, &content, &caching, &others].concat() {
        let endings: Vec<String> = match names {
            TIME | END | DELAY => TimeUnit::spellings().map(String::from).collect(),
            IMAGES | AUDIO => (0..20).map(|number| number.to_string()).collect(),
            _ => Vec::new(),
        };
        for (rank, name) in names.split(' ').enumerate() {
            for ending in endings.iter().map(String::as_str).chain([""]) {
                let meaning = Meaning { names, rank, unit: ending.parse().ok() };
                meanings.insert(key(name).chain(key(ending)).collect(), meaning);
            }
        }
    }
    meanings
});

pub fn meaning(name: &str) -> Meaning {
    let meaning = MEANINGS.get(&key(name).collect::<Vec<_>>()).copied().unwrap_or_default();
    // `timestamps` is a plural, and `timestamp_s` is in seconds.
    let is_plural = meaning.unit.is_some()
        && name
            .strip_suffix(['s', 'S'])
            .is_some_and(|one| is_among(one, meaning.names) && one.ends_with(char::is_alphabetic));
    Meaning { unit: meaning.unit.filter(|_| !is_plural), ..meaning }
}

/// Letter case, spaces, quotes and underscores do not tell names apart.
pub fn key(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(u8::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase())
}

pub fn is_among(name: &str, names: &str) -> bool {
    // Every field of every row meets many lists, and the first letter rules out most of each.
    let first = key(name).next();
    let may_be = |known: &&[u8]| {
        known
            .first()
            .is_none_or(|own| !own.is_ascii_alphanumeric() || Some(own.to_ascii_lowercase()) == first)
    };
    let is_it = |known: &[u8]| {
        known.iter().filter(|own| own.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase).eq(key(name))
    };
    names.as_bytes().split(|byte| *byte == b' ').filter(may_be).any(is_it)
}
