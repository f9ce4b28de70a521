//! Writes JSON straight into a reply's buffer, without building a tree first.

use serde::Serialize;

/// Appends pieces of JSON to a buffer.
pub trait Json: AsMut<Vec<u8>> + Sized {
    #[inline]
    fn raw(&mut self, json: &str) -> &mut Self {
        self.as_mut().extend_from_slice(json.as_bytes());
        self
    }

    fn put(&mut self, value: impl Serialize) -> &mut Self {
        serde_json::to_writer(self.as_mut(), &value).expect("memory takes any write");
        self
    }

    /// Appends the comma that goes before the item at `index` of a list.
    #[inline]
    fn separate(&mut self, index: usize) -> &mut Self {
        if index > 0 {
            self.as_mut().push(b',');
        }
        self
    }

    /// Appends a member's key, which needs no escapes. No value ends in `{`, so that marks the first member.
    fn key(&mut self, key: &str) -> &mut Self {
        let is_first = self.as_mut().last() == Some(&b'{');
        self.raw(if is_first { "\"" } else { ",\"" });
        self.raw(key).raw("\":")
    }

    fn object(&mut self, write_members: impl FnOnce(&mut Self)) -> &mut Self {
        write_members(self.raw("{"));
        self.raw("}")
    }

    fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T),
    ) -> &mut Self {
        self.raw("[");
        for (index, item) in items.into_iter().enumerate() {
            write(self.separate(index), item);
        }
        self.raw("]")
    }
}

impl Json for Vec<u8> {}
