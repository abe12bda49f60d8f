//! What `not_found = ..` needs of a method's types.

/// A `Result`, with "not found" taken out of its error.
pub type Optional<R> = <R as Fallible>::Optional;

/// A `Result`.
#[diagnostic::on_unimplemented(
    message = "`not_found` needs a method that returns a `Result`, but this returns `{Self}`",
    label = "not a `Result`",
    note = "remove `not_found`: `None` is cached without it"
)]
pub trait Fallible {
    /// The type of the error.
    type Error;
    /// `Result<Option<T>, E>` for `Result<T, E>`.
    type Optional;

    /// Turns the error that `is_not_found` into `None`.
    fn into_optional(self, is_not_found: impl FnOnce(&Self::Error) -> bool) -> Self::Optional;
    /// Turns `None` back into that error.
    fn from_optional(optional: Self::Optional, not_found: impl FnOnce() -> Self::Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    type Error = E;
    type Optional = Result<Option<T>, E>;

    fn into_optional(self, is_not_found: impl FnOnce(&E) -> bool) -> Self::Optional {
        self.map(Some).or_else(|error| if is_not_found(&error) { Ok(None) } else { Err(error) })
    }

    fn from_optional(optional: Self::Optional, not_found: impl FnOnce() -> E) -> Self {
        optional?.ok_or_else(not_found)
    }
}

/// Compares a part of the error that a pattern cannot.
pub fn same<T: Comparable>(actual: &T, expected: &T) -> bool {
    actual.equals(expected)
}

/// `PartialEq`, with an error message that fits.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be compared, so the cache cannot recognise this error",
    label = "needs `PartialEq`",
    note = "write the error as its variant, such as `Error::NotFound`, or implement `PartialEq`"
)]
pub trait Comparable {
    /// `==`
    fn equals(&self, other: &Self) -> bool;
}

#[diagnostic::do_not_recommend]
impl<T: PartialEq> Comparable for T {
    fn equals(&self, other: &Self) -> bool {
        self == other
    }
}
