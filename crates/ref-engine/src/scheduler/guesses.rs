//! A request's guesses at its next tokens, and how far they are worth checking.

/// Longer matches are no surer.
const LONGEST_MATCH: usize = 8;
/// The chance that the token after a match of one, two and more tokens comes again, before the request has shown its own.
const USUAL_CHANCES: [f64; LONGEST_MATCH] = [0.1, 0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85];
/// That usual chance weighs as so many tries, and each new try leaves this share of the weight of those before it.
const USUAL_WEIGHT: f64 = 3.0;
const MEMORY: f64 = 0.95;

#[derive(Default)]
pub struct Guesses {
    pub tokens: Vec<u32>,
    /// How many of them the step checks. The others still show whether guessing would have paid.
    pub checked: usize,
    /// The positions that the draft model has in its cache.
    pub drafted: usize,
    /// The length of the match behind the first guess. Each further one has a longer match.
    matched: usize,
    /// For each length of a match, the right guesses and all, with the old ones faded.
    record: [(f64, f64); LONGEST_MATCH],
}

impl Guesses {
    fn place(&self, guess: usize) -> usize {
        (self.matched + guess).clamp(1, LONGEST_MATCH) - 1
    }

    /// Guesses what followed the latest of the longest earlier matches of the text's end.
    pub fn look_up(&mut self, text: &[u32], most: usize) {
        let matching = |end: usize| {
            text[..end]
                .iter()
                .rev()
                .zip(text.iter().rev())
                .take(4 * LONGEST_MATCH)
                .take_while(|(a, b)| a == b)
                .count()
        };
        let ends = (1..text.len()).filter(|end| text.last() == Some(&text[end - 1]));
        if let Some((length, end)) = ends.map(|end| (matching(end), end)).max() {
            self.matched = length;
            // A match that is near the end repeats itself.
            self.tokens.extend(text[end..].iter().cycle().take(most));
        }
    }

    /// A draft model is as sure of each token as of the last. One that rests is slowly trusted again.
    pub fn prepare_for_model(&mut self) {
        const FORGETTING: f64 = 0.98;
        self.matched = LONGEST_MATCH;
        let (right, all) = &mut self.record[LONGEST_MATCH - 1];
        (*right, *all) = (*right * FORGETTING, *all * FORGETTING);
    }

    /// How many guesses, up to `most`, give the most tokens a second if all streams make as many. The costs of a row
    /// for each stream, and of a draft model's step, are shares of a step that only reads the weights.
    pub fn worth_checking(&self, most: usize, rows_cost: f64, model_cost: f64) -> usize {
        let (mut chance, mut tokens, mut best) = (1.0, 1.0, (0, 1.0 / (1.0 + rows_cost)));
        for count in 1..=most {
            let place = self.place(count - 1);
            let (right, all) = self.record[place];
            chance *= (right + USUAL_WEIGHT * USUAL_CHANCES[place]) / (all + USUAL_WEIGHT);
            tokens += chance;
            let speed =
                tokens / (1.0 + rows_cost + count as f64 * (rows_cost + model_cost * (1.0 + rows_cost)));
            best = if speed > best.1 { (count, speed) } else { best };
        }
        best.0
    }

    /// Ends a step that made these tokens.
    pub fn learn(&mut self, made: &[u32]) {
        for (guess, token) in made.iter().enumerate().take(self.tokens.len()) {
            let (right, all) = &mut self.record[self.place(guess)];
            (*right, *all) = (*right * MEMORY + f64::from(self.tokens[guess] == *token), *all * MEMORY + 1.0);
        }
        self.tokens.clear();
        self.checked = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guessed(text: &[u32]) -> Guesses {
        let mut guesses = Guesses::default();
        guesses.look_up(text, 4);
        guesses
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guessed(&[1, 2, 3, 4, 9, 2, 5, 1, 2]).tokens, [3, 4, 9, 2]);
        assert_eq!(guessed(&[2, 3, 2, 5, 2]).tokens, [5, 2, 5, 2]);
        assert!(guessed(&[1, 2, 3]).tokens.is_empty());
    }

    #[test]
    fn guessing_stops_for_weak_matches_for_large_batches_and_after_misses() {
        let text: Vec<u32> = (0..20).chain(0..10).collect();
        let mut sure = guessed(&text);
        assert_eq!([0.15, 30.0].map(|rows_cost| sure.worth_checking(4, rows_cost, 0.0)), [4, 0]);
        assert_eq!(guessed(&[2, 3, 2]).worth_checking(4, 0.15, 0.0), 0);
        for _ in 0..60 {
            sure.learn(&[99]);
            sure.look_up(&text, 4);
        }
        assert!(sure.worth_checking(4, 0.15, 0.0) <= 1);
    }
}
