//! Measures a plan whose steps start different servers. Each lives only for its turn, since one GPU holds one.

use super::measure::Context;
use crate::app::planner::DraftPlan;
use crate::app::session::Session;
use crate::app::terminal;
use crate::data::exit::{Exit, Failure, Result};
use crate::load::endpoint::Endpoint;

pub async fn start_first(context: &mut Context, draft: &mut DraftPlan) -> Result<Endpoint> {
    terminal::say(&format!("{} steps, with one server running at a time", draft.steps.len()));
    let endpoint = context.connect_to(draft, 0).await?;
    draft.settle(0, &endpoint)?;
    Ok(endpoint)
}

/// `session` has the first target. The others are numbered in the order of their first steps.
pub async fn measure(context: &mut Context, draft: &mut DraftPlan, session: &mut Session) -> Result<()> {
    let mut died = false;
    while let Some(target) = draft.steps.get(session.run.steps.len()).map(|step| step.target) {
        let done = session.run.steps.len();
        if done > 0 {
            for death in context.servers.deaths().await {
                terminal::say(&format!("warning: {death}"));
                died = true;
            }
            context.servers.keep_only(&draft.targets[target].location);
            let endpoint = context.connect_to(draft, target).await.map_err(|failure| match failure.exit {
                Exit::Interrupted => {
                    Failure { message: "interrupted; what was measured is saved".into(), ..failure }
                }
                _ => failure.within(format!("the server of step {}", done + 1)),
            })?;
            if target == session.run.plan().targets.len() {
                draft.settle(target, &endpoint)?;
                session.run.header.plan.steps.clone_from(&draft.steps);
            }
            session.set_target(target, endpoint);
        }
        let turn = draft.steps[done..].iter().take_while(|step| step.target == target).count();
        session.measure_up_to(done + turn).await?;
    }
    if died { Err(Failure::cannot_measure("a server died during the run")) } else { Ok(()) }
}
