//! The pieces that the expansions of reads and writes share.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, Ident};

use crate::{
    args::Args,
    mentions::{mention, plain},
    method::Method,
};

pub struct Context<'a> {
    pub method: &'a Method,
    /// The path of what the runtime has for expansions.
    pub runtime: TokenStream,
    /// `move`, unless an expression needs arguments after the body, which then only borrows them.
    pub capture: Option<TokenStream>,
    /// Whether statements of the user's come before the body and may move or shadow the arguments.
    /// Whatever does not use `ret` is then computed ahead of them.
    pub ahead: bool,
}

impl<'a> Context<'a> {
    pub fn new(method: &'a Method, attributes: &[Args], ahead: bool) -> Self {
        let name = match crate_name("mtc-runtime") {
            Ok(FoundCrate::Name(name)) => name,
            _ => "mtc_runtime".to_owned(),
        };
        let name = Ident::new(&name, Span::call_site());
        let mut names: Vec<_> = method.arguments.iter().map(plain).collect();
        names.push("self".to_owned());
        let borrows = attributes.iter().flat_map(Args::expressions).flat_map(parts).any(|part| {
            method.ret_in(part).is_some() && names.iter().any(|name| mention(part, name).is_some())
        });
        let capture = (!borrows).then(|| quote!(move));
        Self { method, runtime: quote!(::#name::__private), capture, ahead }
    }

    /// The body as a future, or as a closure in a method that is not async.
    pub fn deferred(&self, body: &TokenStream) -> TokenStream {
        let Self { runtime, capture, method: Method { output, .. }, .. } = self;
        if self.method.is_blocking() {
            return quote!(#capture || -> #output #body);
        }
        let outcome = local("outcome");
        // An async block has no place for its type, which `?` and `return` need from the start.
        quote!(async #capture {
            if let #runtime::Option::Some(#outcome) = #runtime::Option::None::<#output> {
                #[allow(unreachable_code)]
                return #outcome;
            }
            #[allow(clippy::diverging_sub_expression)]
            let #outcome: #output = #body;
            #[allow(unreachable_code)]
            #outcome
        })
    }

    pub fn wait(&self, future: &TokenStream) -> TokenStream {
        let runtime = &self.runtime;
        if self.method.is_blocking() {
            quote!(#runtime::block_on(#future))
        } else {
            quote!(#future.await)
        }
    }

    /// Returns from the method if `step` has its outcome, and otherwise gives the next step.
    pub fn or_return(&self, step: &TokenStream) -> TokenStream {
        let (runtime, next) = (&self.runtime, local("next"));
        quote!(match #step {
            #runtime::ControlFlow::Break(#next) => return #next,
            #runtime::ControlFlow::Continue(#next) => #next,
        })
    }

    /// The statements that give `options` the attribute's `when`, `ttl` and `version`.
    pub fn options(&self, args: &Args, options: &TokenStream) -> Statements {
        let mut statements = Statements::default();
        if let Some(when) = &args.options.when {
            self.place(&mut statements, when, &quote!(#options.when(#when);));
        }
        if let Some(ttl) = &args.options.ttl {
            self.place(&mut statements, ttl, &quote!(#options.ttl(#ttl);));
        }
        if let Some(version) = &args.options.version {
            let borrowed = borrow(version);
            self.place(&mut statements, version, &quote!(#options.version(#borrowed);));
        }
        statements
    }

    /// Puts a statement after the body if `expression` uses `ret`, and otherwise before it.
    pub fn place(&self, statements: &mut Statements, expression: &Expr, statement: &TokenStream) {
        let returned = local("returned");
        match self.method.ret_in(expression) {
            // The user's own token, so that it is found from inside their macros too.
            Some(ret) => statements.after.extend(quote!({ let #ret = #returned; #statement })),
            None => statements.before.extend(statement.clone()),
        }
    }
}

#[derive(Default)]
pub struct Statements {
    pub before: TokenStream,
    /// These find the returned value in `local("returned")`.
    pub after: TokenStream,
}

/// A variable that the user's code can neither see nor hide.
pub fn local(name: &str) -> Ident {
    Ident::new(&format!("__mtc_{name}"), Span::mixed_site())
}

/// The parts of a tuple, or else the expression itself.
pub fn parts(expression: &Expr) -> Vec<&Expr> {
    match expression {
        Expr::Tuple(tuple) => tuple.elems.iter().collect(),
        other => vec![other],
    }
}

/// `&(expression)`, which moves no part of a tuple.
pub fn borrow(expression: &Expr) -> TokenStream {
    match expression {
        Expr::Tuple(tuple) => {
            let parts = tuple.elems.iter().map(borrow);
            borrow_at(expression, &quote!(#(#parts,)*))
        }
        other => borrow_at(other, &other.to_token_stream()),
    }
}

/// `&(inner)`, for which errors point at the whole of `source`, and lints see generated code.
pub fn borrow_at(source: &impl ToTokens, inner: &TokenStream) -> TokenStream {
    let mut spans = source
        .to_token_stream()
        .into_iter()
        .map(|token| Span::mixed_site().located_at(token.span()));
    let first = spans.next().unwrap_or_else(Span::mixed_site);
    let (and, group) =
        (quote_spanned!(first=> &), quote_spanned!(spans.last().unwrap_or(first)=> (#inner)));
    quote!(#and #group)
}
