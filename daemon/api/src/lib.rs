//! The protocols that Hearth speaks.
