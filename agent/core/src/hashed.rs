//! A shared value that is hashed once, so that telling whether it has changed costs nothing however large it is.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

#[derive(Debug)]
pub struct Hashed<T: ?Sized> {
    digest: u64,
    value: Arc<T>,
}

impl<T: ?Sized + Hash> Hashed<T> {
    pub fn new(value: impl Into<Arc<T>>) -> Self {
        let value = value.into();
        Self { digest: crate::digest(&value), value }
    }
}

impl From<Vec<u8>> for Hashed<[u8]> {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(bytes)
    }
}

impl From<&[u8]> for Hashed<[u8]> {
    fn from(bytes: &[u8]) -> Self {
        Self::new(bytes)
    }
}

impl Default for Hashed<[u8]> {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl<T: ?Sized> Clone for Hashed<T> {
    fn clone(&self) -> Self {
        Self { digest: self.digest, value: self.value.clone() }
    }
}

impl<T: ?Sized> Deref for Hashed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: ?Sized + PartialEq> PartialEq for Hashed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest && (Arc::ptr_eq(&self.value, &other.value) || self.value == other.value)
    }
}

impl<T: ?Sized + Eq> Eq for Hashed<T> {}

impl<T: ?Sized> Hash for Hashed<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.digest);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Counts how often its content is looked at.
    struct Counted<'a>(u8, &'a Cell<u32>);

    impl Hash for Counted<'_> {
        fn hash<H: Hasher>(&self, hasher: &mut H) {
            self.1.set(self.1.get() + 1);
            self.0.hash(hasher);
        }
    }

    impl PartialEq for Counted<'_> {
        fn eq(&self, other: &Self) -> bool {
            self.1.set(self.1.get() + 1);
            self.0 == other.0
        }
    }

    #[test]
    fn content_is_read_once_however_often_it_is_compared() {
        let looks = Cell::new(0);
        let [one, other, twin] = [1, 2, 1].map(|it| Hashed::<Counted>::new(Counted(it, &looks)));
        let copy = one.clone();
        assert!(one == copy && one != other && crate::digest(&one) != crate::digest(&other));
        assert_eq!(looks.get(), 3);
        assert!(one == twin && crate::digest(&one) == crate::digest(&twin));
    }
}
