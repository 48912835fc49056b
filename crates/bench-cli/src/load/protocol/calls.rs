//! Joins the tool calls of a reply from their pieces.

use super::given;
use super::json::LONGEST_LIST;
use super::update::CallPiece;
use crate::load::message::ToolCall;

#[derive(Debug, Default)]
pub struct Calls(Vec<Joining>);

#[derive(Debug)]
struct Joining {
    choice: u32,
    index: Option<u32>,
    call: ToolCall,
}

impl Calls {
    pub fn add(&mut self, choice: u32, piece: &CallPiece) {
        let same_place = |known: &&mut Joining| {
            known.choice == choice
                && piece.index.map_or(piece.name.is_empty(), |index| known.index == Some(index))
        };
        // Gemini gives all its calls one index.
        let is_another = |call: &ToolCall| {
            !piece.name.is_empty() && !call.id.is_empty() && !piece.id.is_empty() && call.id != piece.id
        };
        let has_room = self.0.len() < LONGEST_LIST;
        let known = self.0.iter_mut().rev().find(same_place).map(|known| &mut known.call);
        match known.filter(|call| !is_another(call)) {
            Some(call) => {
                // Some servers repeat the name with every piece, and some send it in pieces too.
                if call.name != piece.name {
                    call.name += &piece.name;
                }
                if call.id.is_empty() {
                    call.id.clone_from(&piece.id);
                }
                call.arguments += &piece.arguments;
                given::join(&mut call.attached, piece.attached.clone());
            }
            None if has_room => {
                let CallPiece { index, id, name, arguments, attached } = piece.clone();
                self.0.push(Joining { choice, index, call: ToolCall { id, name, arguments, attached } });
            }
            None => {}
        }
    }

    /// Those of one choice, or without it all.
    pub fn of_choice(self, choice: Option<u32>) -> Vec<ToolCall> {
        let chosen = self.0.into_iter().filter(|known| choice.is_none_or(|choice| choice == known.choice));
        chosen.map(|known| known.call).collect()
    }
}
