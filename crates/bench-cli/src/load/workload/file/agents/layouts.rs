//! The layouts in which recorders write a session's calls, a record each. `paths` says how a path is read.

use crate::load::workload::file::names::{
    ANSWER, CACHED, COPIES, DELAY, END, INPUT_LENGTH, MESSAGES, Names, OUTPUT_LENGTH, OUTPUT_LIMIT,
    REPLY_FORMAT, SESSION, SYSTEM, TIME, TOOL_CHOICE, TOOLS,
};
use crate::load::workload::file::options::TimeUnit;

// What only these layouts have.
pub const ID: Names = "id";
pub const PARENT: Names = "parent";
pub const ROUND: Names = "round";
pub const DURATION: Names = "duration";
pub const KIND: Names = "kind";
pub const FAILURE: Names = "failure";

/// The kinds of span that call a model for text, and those that run a tool.
pub const MODEL_CALLS: Names = "chat text_completion generate_content completion llm generation";
pub const TOOL_RUNS: Names = "execute_tool tool";

pub struct Layout {
    pub name: &'static str,
    /// A record has all the paths of one of these.
    pub marks: &'static [&'static str],
    pub records: Records,
    /// Of its lengths of time.
    pub unit: TimeUnit,
    /// What each field means, and where it may be: the first path that leads to something counts. Of several
    /// values, lengths add up, the latest time counts, and the first prompt that can be read is sent.
    pub fields: &'static [(Names, &'static str)],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Records {
    /// The messages of a conversation. The pause comes before each.
    Messages,
    /// Calls, one after another. The pause comes after each.
    Rounds,
    /// A tree of timed spans, of which some are calls.
    Spans,
}

pub const LAYOUTS: [&Layout; 6] =
    [&MLPERF, &TRACELAB, &TRACELAB_TABLE, &LANGFUSE, &LANGSMITH, &OPENTELEMETRY];

const MLPERF: Layout = Layout {
    name: "MLPerf",
    marks: &["conversation_id role turn"],
    records: Records::Messages,
    unit: TimeUnit::SECONDS,
    fields: &[
        (SESSION, "conversation_id"),
        (ROUND, "turn"),
        (DELAY, "delay_seconds"),
        (SYSTEM, "system"),
        (TOOLS, "tools"),
    ],
};

const TRACELAB: Layout = Layout {
    name: "TraceLab",
    marks: &["round_index input_tokens_total session_id"],
    records: Records::Rounds,
    unit: TimeUnit::MILLISECONDS,
    fields: &[
        (SESSION, "session_id"),
        (ROUND, "round_index"),
        (TIME, "timing_events.*.event_type=user_message|tool_result.timestamp"),
        (END, "timing_events.*.event_type=reasoning|text|tool_call.timestamp"),
        (DELAY, "tool_wait_after_ms tools.*.tool_wall_latency_ms"),
        (INPUT_LENGTH, "input_tokens_total"),
        (CACHED, "prefix_tokens"),
        (OUTPUT_LENGTH, "output_tokens"),
    ],
};

const TRACELAB_TABLE: Layout = Layout {
    marks: &["round_idx input_len session_id|id"],
    fields: &[
        (SESSION, "session_id id"),
        (ROUND, "round_idx"),
        (DELAY, "tool_wait_after_ms"),
        (INPUT_LENGTH, "input_len"),
        (INPUT_LENGTH, "prefix_len"),
        (CACHED, "prefix_len"),
        (OUTPUT_LENGTH, "output_len output_tokens output_length"),
    ],
    ..TRACELAB
};

/// Its observations, from the API, the interface or a bucket. `input` is what the traced function was given.
const LANGFUSE: Layout = Layout {
    name: "Langfuse",
    marks: &[
        "type=generation start_time",
        "type=span|event|agent|tool|chain|retriever|evaluator|embedding|guardrail trace_id start_time",
    ],
    records: Records::Spans,
    unit: TimeUnit::MILLISECONDS,
    fields: &[
        (SESSION, "trace_id id"),
        (ID, "id"),
        (PARENT, "parent_observation_id"),
        (KIND, "type"),
        (FAILURE, "level=error.level"),
        (TIME, "start_time"),
        (END, "end_time"),
        (MESSAGES, "input.messages input.contents input.input input.prompt input"),
        (SYSTEM, "input.system input.instructions input.system_instruction input.config.system_instruction"),
        (TOOLS, "input.tools input.functions input.config.tools"),
        (TOOL_CHOICE, "input.tool_choice"),
        (REPLY_FORMAT, "model_parameters.response_format input.response_format"),
        (COPIES, "model_parameters.n"),
        (
            INPUT_LENGTH,
            "usage_details.*input usage_details.prompt_tokens usage.input usage.prompt_tokens input_usage prompt_tokens input_tokens",
        ),
        (CACHED, "usage_details.input_cached_tokens|input_cache_read|cache_read_input_tokens"),
        (
            OUTPUT_LENGTH,
            "usage_details.*output usage_details.completion_tokens usage.output usage.completion_tokens output_usage completion_tokens output_tokens",
        ),
        (ANSWER, "output"),
        (OUTPUT_LIMIT, "model_parameters.max_tokens|max_completion_tokens"),
    ],
};

/// Its runs. Those around a call repeat the call's counts.
const LANGSMITH: Layout = Layout {
    name: "LangSmith",
    marks: &["run_type start_time"],
    fields: &[
        (SESSION, "trace_id id"),
        (ID, "id"),
        (PARENT, "parent_run_id"),
        (KIND, "run_type"),
        (FAILURE, "error"),
        (TIME, "start_time"),
        (END, "end_time"),
        (MESSAGES, "inputs.messages inputs.prompt"),
        (TOOLS, "inputs.tools extra.invocation_params.tools"),
        (INPUT_LENGTH, "prompt_tokens"),
        (OUTPUT_LENGTH, "completion_tokens"),
    ],
    ..LANGFUSE
};

/// Spans as OTLP, the SDKs, Jaeger, Tempo or Phoenix write them, with the attributes of OpenTelemetry's GenAI
/// conventions, of OpenInference or of OpenLLMetry.
const OPENTELEMETRY: Layout = Layout {
    name: "OpenTelemetry",
    marks: &[
        "span_id attributes|tags|span_attributes|span_kind|start_time_unix_nano",
        "context.span_id",
        "attributes start_time end_time",
    ],
    records: Records::Spans,
    unit: TimeUnit::MICROSECONDS,
    fields: &[
        (SESSION, "trace_id context.trace_id"),
        (ID, "span_id context.span_id"),
        (
            PARENT,
            "parent_span_id parent_id parent_span_context.span_id references.*.ref_type=child_of.span_id",
        ),
        (
            KIND,
            "openinference.span.kind gen_ai.operation.name llm.request.type span_kind=llm|chain|tool|agent|embedding|retriever|reranker.span_kind",
        ),
        (
            FAILURE,
            "error.type error=true.error status.code|status_code=2|error|status_code_error status_code=error.status_code otel.status_code=error",
        ),
        (TIME, "start_time start_time_unix_nano timestamp"),
        (END, "end_time end_time_unix_nano"),
        (DURATION, "duration"),
        (MESSAGES, "gen_ai.input.messages llm.input_messages gen_ai.prompt ai.prompt.messages"),
        (MESSAGES, "input.value.messages input.value.contents input.value.input llm.prompts.* input.value"),
        (SYSTEM, "gen_ai.system_instructions"),
        (TOOLS, "gen_ai.tool.definitions llm.tools llm.request.functions llm.invocation_parameters.tools"),
        (TOOL_CHOICE, "llm.invocation_parameters.tool_choice"),
        (REPLY_FORMAT, "llm.invocation_parameters.response_format"),
        (COPIES, "gen_ai.request.choice.count gen_ai.request.n llm.invocation_parameters.n"),
        (INPUT_LENGTH, "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens llm.token_count.prompt"),
        (
            CACHED,
            "gen_ai.usage.cache_read.input_tokens gen_ai.usage.cache_read_input_tokens llm.token_count.prompt_details.cache_read",
        ),
        (
            OUTPUT_LENGTH,
            "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens llm.token_count.completion",
        ),
        (
            ANSWER,
            "gen_ai.output.messages gen_ai.output.text llm.output_messages gen_ai.completion output.value",
        ),
        (
            OUTPUT_LIMIT,
            "gen_ai.request.max_tokens llm.invocation_parameters.max_tokens|max_completion_tokens",
        ),
    ],
};
