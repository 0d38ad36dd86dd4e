//! Looks for markers at the start of text that is still arriving.

/// Markup, with its names and white space, is no longer than this. Trying again as text arrives thus stays cheap.
const REACH: usize = 1024;

/// Why something was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// The text ends too early to tell.
    Wait,
    /// It is not there.
    No,
}

pub type Scan<T = ()> = Result<T, Miss>;

/// Tries `second` only where `first` is certainly not there, so the choice does not depend on how text is cut.
pub fn or<T>(first: Scan<T>, second: impl FnOnce() -> Scan<T>) -> Scan<T> {
    match first {
        Err(Miss::No) => second(),
        decided => decided,
    }
}

/// A position in the text. Each method returns the position after what it found.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    text: &'a str,
    /// Bytes passed so far.
    pub at: usize,
    /// What it means to run out of text.
    end: Miss,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let end = if text.len() >= REACH { Miss::No } else { Miss::Wait };
        Self { text: &text[..text.floor_char_boundary(REACH)], at: 0, end }
    }

    /// Exactly this text.
    pub fn exact(self, marker: &str) -> Scan<Self> {
        let rest = &self.text[self.at..];
        match rest.starts_with(marker) {
            true => Ok(Self { at: self.at + marker.len(), ..self }),
            false if marker.starts_with(rest) => Err(self.end),
            false => Err(Miss::No),
        }
    }

    /// Any white space, then the marker without its own. An empty marker is always there.
    pub fn take(self, marker: &str) -> Scan<Self> {
        match marker.trim() {
            "" => Ok(self),
            marker => self.blank().exact(marker),
        }
    }

    /// The first of these markers that is there. Empty ones are not.
    pub fn any(self, markers: &[&str]) -> Scan<Self> {
        let markers = markers.iter().filter(|marker| !marker.trim().is_empty());
        markers.map(|marker| self.take(marker)).find(|found| !matches!(found, Err(Miss::No))).unwrap_or(Err(Miss::No))
    }

    /// Any white space, then at least one character, up to one at which it `ends`.
    pub fn word(self, ends: impl Fn(char) -> bool) -> Scan<(&'a str, Self)> {
        let start = self.blank().at;
        match self.text[start..].find(ends).ok_or(self.end)? {
            0 => Err(Miss::No),
            length => Ok((&self.text[start..start + length], Self { at: start + length, ..self })),
        }
    }

    /// Anything on this line, then the marker.
    pub fn past(self, marker: &str) -> Scan<Self> {
        let (line, ended) = self.text[self.at..]
            .split_once('\n')
            .map_or((&self.text[self.at..], self.end), |(line, _)| (line, Miss::No));
        Ok(Self { at: self.at + line.find(marker).ok_or(ended)? + marker.len(), ..self })
    }

    /// The text from here to a later position.
    pub fn until(self, later: Self) -> &'a str {
        &self.text[self.at..later.at]
    }

    /// Any white space.
    pub fn blank(self) -> Self {
        Self { at: self.text.len() - self.text[self.at..].trim_start().len(), ..self }
    }
}

/// The length of the first character, and of those after it until one that `starts` a marker.
pub fn plain(text: &str, starts: impl Fn(char) -> bool) -> usize {
    let first = text.ceil_char_boundary(1);
    text[first..].find(starts).map_or(text.len(), |length| first + length)
}
