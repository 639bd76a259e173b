//! What is kept of a conversation's content: hashes, and sketches that tell near-identical texts.

/// The likeness of two texts is judged by this many of their pairs of words.
const SAMPLE: usize = 24;
/// The part of those that near-identical texts have in common.
const ALIKE: f64 = 0.66;

/// Where a request stands in its conversation.
#[derive(Clone, Debug, Default)]
pub(crate) struct Transcript {
    /// The hash of all that comes before the model's first turn.
    pub(crate) opening: u64,
    /// The hash of how it ends. `None` if it is nothing but its opening.
    pub(crate) end: Option<u64>,
    /// The same for the requests that may have come just before it, or the id of the reply that it follows.
    pub(crate) earlier: Vec<u64>,
    pub(crate) messages: u32,
    /// What it adds to the model's last turn.
    pub(crate) news: Sketch,
}

/// What a model has replied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Output {
    pub(crate) sketch: Sketch,
    /// The hash of its tool calls, if it has any.
    pub(crate) calls: Option<u64>,
    /// The hash of the id by which a later request can follow it.
    pub(crate) id: Option<u64>,
}

/// The lowest hashes of a text's pairs of words, in order. Unused places hold the highest number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sketch([u32; SAMPLE]);

impl Default for Sketch {
    fn default() -> Self {
        Self([u32::MAX; SAMPLE])
    }
}

impl Sketch {
    /// Two empty texts are alike.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let mut all: Vec<_> = self.0.iter().chain(&other.0).filter(|&&it| it != u32::MAX).collect();
        all.sort_unstable();
        let lowest = all.chunk_by(|a, b| a == b).take(SAMPLE);
        let shared = lowest.clone().filter(|both| both.len() == 2).count();
        shared as f64 >= ALIKE * lowest.count() as f64
    }

    fn add(&mut self, hash: u32) {
        if hash < self.0[SAMPLE - 1]
            && let Err(at) = self.0.binary_search(&hash)
        {
            self.0[at..].rotate_right(1);
            self.0[at] = hash;
        }
    }
}

/// Sketches a text that arrives in pieces, which may split its words.
#[derive(Debug, Default)]
pub(crate) struct Sketcher {
    sketch: Sketch,
    word: Digest,
    last_word: Digest,
}

impl Sketcher {
    pub(crate) fn feed(&mut self, text: &str) {
        for c in text.chars() {
            if c.is_alphanumeric() {
                self.word.add(c.to_ascii_lowercase().into());
            }
            // Chinese and Japanese have no spaces, so each of their characters is a word.
            if !c.is_alphanumeric() || c >= '\u{2e80}' {
                self.end_word();
            }
        }
    }

    pub(crate) fn end_word(&mut self) {
        if self.word != Digest::default() {
            let word = std::mem::take(&mut self.word);
            let mut pair = std::mem::replace(&mut self.last_word, word);
            pair.add(word.0);
            self.sketch.add((pair.0 >> 32) as u32);
        }
    }

    pub(crate) fn finish(&mut self) -> Sketch {
        self.end_word();
        self.sketch
    }
}

/// A hash that is quick to take a character at a time. Whoever forges a collision trips only their
/// own breaker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Digest(pub(crate) u64);

impl Digest {
    pub(crate) fn add(&mut self, value: u64) {
        let product = u128::from(self.0.rotate_left(23) ^ value ^ 0x243f_6a88_85a3_08d3)
            * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product >> 64) as u64 ^ product as u64;
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::quota::tasks) fn sketch(text: &str) -> Sketch {
        let mut sketcher = Sketcher::default();
        sketcher.feed(text);
        sketcher.finish()
    }

    #[test]
    fn a_few_changed_words_leave_a_text_alike_and_half_of_them_do_not() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let words: Vec<_> =
                (0..random.usize(40..2000)).map(|_| random.u32(..5000).to_string()).collect();
            let changed = |every| {
                let words = words.iter().enumerate();
                Vec::from_iter(words.map(|(at, word)| if at % every == 0 { "other" } else { word }))
                    .join(" ")
            };
            let whole = sketch(&words.join(" "));
            assert!(
                whole.is_like(&sketch(&changed(40))) && !whole.is_like(&sketch(&changed(2))),
                "{seed}"
            );
        }
    }

    #[test]
    fn pieces_case_and_punctuation_make_no_difference() {
        let mut sketcher = Sketcher::default();
        ["The qu", "ick, brown\n", "FOX"].into_iter().for_each(|piece| sketcher.feed(piece));
        assert_eq!(sketcher.finish(), sketch("the quick brown fox"));
        assert!(
            sketch("我们明天再试一次这个构建好不好呢")
                .is_like(&sketch("我们明天再试一次这个构建好不好啊"))
        );
        assert!(!sketch("yes").is_like(&sketch("no")) && !sketch("yes").is_like(&sketch("")));
    }
}
