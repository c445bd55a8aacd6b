//! The JSON Schema of a config file. It is derived from the types, except for those whose TOML form differs from their
//! Rust form.

use std::borrow::Cow;

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

use super::file::File;
use super::rule::Opened;
use super::secret::SecretSource;
use super::store::DatabaseUrl;
use super::values::{List, Span};
use crate::base::money::Money;

pub fn schema() -> Schema {
    // Defaults are removed, because they would be shown in their Rust form and not as a user writes them.
    let without_defaults = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    // Editors know this draft best.
    let settings = SchemaSettings::draft07().with_transform(without_defaults);
    let mut schema = settings.into_generator().into_root_schema_for::<File>();
    schema.insert("title".into(), "Tollgate config".into());
    schema
}

/// Gives a type the schema of what it is read from.
macro_rules! written_as {
    ($($name:ty => $written:ty),*) => {$(
        impl schemars::JsonSchema for $name {
            fn inline_schema() -> bool {
                true
            }
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }
            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                generator.subschema_for::<$written>()
            }
        }
    )*};
}
pub(super) use written_as;

written_as!(
    Span => String,
    Opened => Either<bool, List<String>>,
    DatabaseUrl => Either<String, SecretSource>
);

#[derive(JsonSchema)]
#[schemars(untagged, inline)]
#[expect(dead_code, reason = "only its schema is used")]
enum Either<A, B> {
    One(A),
    Other(B),
}

/// The spelling that an editor offers. Any letter case is read.
#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase", inline, description = "")]
pub enum VerdictWord {
    Allow,
    Ask,
    Deny,
}

/// US dollars are written as a number, and can also be read from text.
impl JsonSchema for Money {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> Cow<'static, str> {
        "Money".into()
    }
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        if generator.contract().is_serialize() {
            generator.subschema_for::<f64>()
        } else {
            generator.subschema_for::<Either<f64, String>>()
        }
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }
    fn schema_name() -> Cow<'static, str> {
        format!("List_of_{}", T::schema_name()).into()
    }
    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [generator.subschema_for::<T>(), generator.subschema_for::<Vec<T>>()]})
    }
}
