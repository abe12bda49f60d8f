//! Values, and the return types that carry them.

use serde::{Serialize, de::DeserializeOwned};

/// A type that can be a region's value. Implemented for every type that has the traits it needs.
///
/// `PartialEq` is how the cache checks that a value survives the codec, so it should compare every
/// field.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a region's value",
    label = "lacks a trait that values need",
    note = "add `#[derive(Clone, PartialEq, Serialize, Deserialize)]`; the type must also be `Send + Sync`"
)]
pub trait Value: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<V: Clone + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static> Value for V {}

/// What a loader may return for a region of `V`: `V`, `Option<V>`, or either in a `Result`.
#[diagnostic::on_unimplemented(
    message = "the region holds `{V}`, but this returns `{Self}`",
    label = "does not carry a `{V}`",
    note = "return `{V}` or an `Option` of it, in a `Result` or not; `cache_update` can also be given `value = ..`"
)]
pub trait Returns<V>: Sized {
    /// `None` if there is no value and the type cannot say so.
    #[doc(hidden)]
    fn from_answer(answer: Option<V>) -> Option<Self>;
    /// Gives an error back as it is.
    #[doc(hidden)]
    fn into_answer(self) -> Result<Option<V>, Self>;
    #[doc(hidden)]
    fn value(&self) -> Option<&V>;
}

#[diagnostic::do_not_recommend]
impl<V> Returns<V> for V {
    fn from_answer(answer: Option<V>) -> Option<Self> {
        answer
    }

    fn into_answer(self) -> Result<Option<V>, Self> {
        Ok(Some(self))
    }

    fn value(&self) -> Option<&V> {
        Some(self)
    }
}

#[diagnostic::do_not_recommend]
impl<V> Returns<V> for Option<V> {
    fn from_answer(answer: Option<V>) -> Option<Self> {
        Some(answer)
    }

    fn into_answer(self) -> Result<Option<V>, Self> {
        Ok(self)
    }

    fn value(&self) -> Option<&V> {
        self.as_ref()
    }
}

#[diagnostic::do_not_recommend]
impl<V, E> Returns<V> for Result<V, E> {
    fn from_answer(answer: Option<V>) -> Option<Self> {
        answer.map(Ok)
    }

    fn into_answer(self) -> Result<Option<V>, Self> {
        self.map(Some).map_err(Err)
    }

    fn value(&self) -> Option<&V> {
        self.as_ref().ok()
    }
}

#[diagnostic::do_not_recommend]
impl<V, E> Returns<V> for Result<Option<V>, E> {
    fn from_answer(answer: Option<V>) -> Option<Self> {
        Some(Ok(answer))
    }

    fn into_answer(self) -> Result<Option<V>, Self> {
        self.map_err(Err)
    }

    fn value(&self) -> Option<&V> {
        self.as_ref().ok()?.as_ref()
    }
}
