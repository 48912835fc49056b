//! Holds JSON against the schema in the manual.

use serde_json::Value;

/// `definition` is a name in the schema's `$defs`, or empty for `run.json`.
#[track_caller]
pub fn assert_fits(definition: &str, value: &Value) {
    const ROOT: &str = "file:///run.schema.json";
    thread_local! {
        static COMPILED: std::cell::RefCell<(boon::Compiler, boon::Schemas)> = {
            let mut compiler = boon::Compiler::new();
            let schema = serde_json::from_str(include_str!("../../../docs/run.schema.json")).unwrap();
            compiler.add_resource(ROOT, schema).unwrap();
            (compiler, boon::Schemas::new()).into()
        };
    }
    let place = if definition.is_empty() { ROOT.into() } else { format!("{ROOT}#/$defs/{definition}") };
    COMPILED.with_borrow_mut(|(compiler, schemas)| {
        let schema = compiler.compile(&place, schemas).unwrap();
        schemas.validate(value, schema).unwrap_or_else(|error| panic!("{error:#}"));
    });
}
