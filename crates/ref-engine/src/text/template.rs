//! A model's own chat template, rendered as `transformers` renders it.

use minijinja::{Environment, ErrorKind, Value, context};
use serde::Serialize;

/// Ends a runaway template within a second or so. A real one takes a few hundred for each message.
const MOST_INSTRUCTIONS: u64 = 20_000_000;
const NAME: &str = "chat_template";

#[derive(Serialize)]
pub struct Message {
    pub role: String,
    pub content: String,
}

/// A model with no usable template still serves plain completions, so the reason is kept for chat requests.
pub struct ChatTemplate(Result<Environment<'static>, String>);

impl ChatTemplate {
    pub fn new(source: Option<&str>, start_token: &str, end_token: &str) -> Self {
        let Some(source) = source else { return Self(Err("the model has no chat template".into())) };
        let mut environment = Environment::new();
        environment.set_fuel(Some(MOST_INSTRUCTIONS));
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_global("bos_token", start_token);
        environment.add_global("eos_token", end_token);
        environment.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now())
                .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
        });
        // Templates ask this of `tools`, and Python's None is not.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        let compiled = environment.add_template_owned(NAME, without_generation_tags(source));
        Self(
            compiled
                .map(|()| environment)
                .map_err(|error| format!("the model's chat template is broken ({error})")),
        )
    }

    /// The conversation, ending where the assistant's answer begins.
    pub fn render(&self, messages: &[Message]) -> Result<String, String> {
        let environment = self.0.as_ref().map_err(|reason| format!("{reason}; use /v1/completions"))?;
        environment
            .get_template(NAME)
            .and_then(|template| {
                template.render(
                    context! { messages, tools => (), documents => (), add_generation_prompt => true },
                )
            })
            .map_err(|error| format!("the model's chat template refused these messages: {error}"))
    }
}

/// `{% generation %}` marks the assistant's text for training. Here it is only a scope.
fn without_generation_tags(source: &str) -> String {
    let rename = |piece: &str| {
        let tag = piece.split_once("%}").map_or("", |(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            "generation" | "endgeneration" => piece.replacen("generation", "with", 1),
            _ => piece.to_owned(),
        }
    };
    source.split_inclusive("{%").map(rename).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: Option<&str>) -> Result<String, String> {
        ChatTemplate::new(source, "<s>", "</s>")
            .render(&[Message { role: "user".into(), content: " {{ 1 }} <b> ".into() }])
    }

    #[test]
    fn has_pythons_methods_and_leaves_content_as_text() {
        let source = "{{ bos_token }}{% for m in messages %}\n  {% if m.role.startswith('u') %}{{ m.content.strip() }}\
                      {% endif %}{% endfor %}{% if add_generation_prompt %}!{% endif %}";
        assert_eq!(render(Some(source)).unwrap(), "<s>{{ 1 }} <b>!");
    }

    #[test]
    fn has_what_transformers_adds() {
        let tools =
            "{{ tools is defined and tools is none and documents is none and tools is not iterable }}";
        assert_eq!(render(Some(tools)).unwrap().to_lowercase(), "true");
        let marked = "a {%- generation -%} generation {% endgeneration %}\nb";
        assert_eq!(render(Some(marked)).unwrap(), "ageneration b");
        let date = render(Some("{{ strftime_now('%d %b %Y') }}")).unwrap();
        assert!(jiff::civil::Date::strptime("%d %b %Y", date).unwrap().year() >= 2025);
    }

    #[test]
    fn says_why_it_cannot_render() {
        assert!(render(None).unwrap_err().contains("/v1/completions"));
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        assert!(render(Some(endless)).unwrap_err().contains("fuel"));
        assert!(render(Some("{% if %}")).unwrap_err().contains("broken"));
        assert!(
            render(Some("{{ raise_exception('roles must alternate') }}")).unwrap_err().contains("alternate")
        );
    }
}
