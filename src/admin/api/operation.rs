//! A route with its description. The description is taken from the handler's signature, so a handler compiles only if
//! each of its arguments, and what it returns, can say what it is on the wire.

use std::sync::Arc;

use axum::handler::Handler;
use axum::routing::MethodRouter;

use super::openapi::{Describe, Description};
use crate::admin::listener::Admin;
use crate::config::access::Role;

pub struct Operation {
    /// In lower case, as OpenAPI has it.
    pub method: &'static str,
    pub path: &'static str,
    /// A caller needs one of them. With none, it takes no credential.
    pub roles: &'static [Role],
    pub id: &'static str,
    pub summary: &'static str,
    pub handler: MethodRouter<Arc<Admin>>,
    pub describe: fn(&mut Description<'_>),
}

/// A route whose operation has no name yet.
pub struct Unnamed(Operation);

impl Unnamed {
    pub fn named(self, id: &'static str, summary: &'static str) -> Operation {
        Operation { id, summary, ..self.0 }
    }
}

pub fn get<H, T: 'static, Args>(path: &'static str, roles: &'static [Role], handler: H) -> Unnamed
where
    H: Handler<T, Arc<Admin>> + Signature<Args>,
{
    let handler = axum::routing::get(handler);
    Unnamed(Operation { method: "get", path, roles, id: "", summary: "", handler, describe: H::describe })
}

pub fn post<H, T: 'static, Args>(path: &'static str, roles: &'static [Role], handler: H) -> Unnamed
where
    H: Handler<T, Arc<Admin>> + Signature<Args>,
{
    let handler = axum::routing::post(handler);
    Unnamed(Operation { method: "post", path, roles, id: "", summary: "", handler, describe: H::describe })
}

/// An async function whose arguments and result can be described.
pub trait Signature<Args> {
    fn describe(description: &mut Description<'_>);
}

macro_rules! signature {
    ($($argument:ident),*) => {
        impl<F, Fut, $($argument: Describe),*> Signature<($($argument,)*)> for F
        where
            F: FnOnce($($argument),*) -> Fut,
            Fut: Future<Output: Describe>,
        {
            fn describe(description: &mut Description<'_>) {
                $($argument::describe(description);)*
                <Fut::Output as Describe>::describe(description);
            }
        }
    };
}

signature!();
signature!(A);
signature!(A, B);
signature!(A, B, C);
signature!(A, B, C, D);
signature!(A, B, C, D, E);
signature!(A, B, C, D, E, G);
