//! `#[cache_update]` and `#[cache_evict]`

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Expr, Ident};

use super::{
    context::{Context, borrow, borrow_at, iterator, local},
    options::{Statements, Time},
};
use crate::{
    args::{Args, Kind, Options},
    arguments::split,
};

/// All of a method's writes.
pub struct Writes {
    names: Vec<Ident>,
    statements: Statements,
    /// Whether one of them may store a value.
    updates: bool,
}

impl Writes {
    pub fn new(context: &Context, all: &[&Args]) -> Self {
        let names: Vec<_> = (0..all.len()).map(|index| local(&format!("write_{index}"))).collect();
        let mut statements = Statements::default();
        for (args, write) in all.iter().zip(&names) {
            let Statements { first, before, after } = one(context, args, write);
            statements.first.extend(first);
            statements.before.extend(before);
            statements.after.extend(after);
            if args.kind == Kind::Update {
                let body = local("body");
                statements.after.extend(quote!(#write.built_by(&#body);));
            }
        }
        // A `ttl` runs from `open`, so nothing may be awaited between the two.
        let runtime = &context.runtime;
        let begin = context.wait(&quote!(#runtime::begin([#(#names.open()),*])));
        statements.before.extend(quote!(#begin;));
        Self { names, statements, updates: all.iter().any(|args| args.kind == Kind::Update) }
    }

    pub fn around(
        self,
        context: &Context,
        body: &TokenStream,
        early: &mut TokenStream,
    ) -> TokenStream {
        let (runtime, writes) = (&context.runtime, self.names);
        let [outcome, step, ending] = ["outcome", "step", "ending"].map(local);
        let Statements { mut first, mut before, mut after } = self.statements;
        if context.ahead {
            early.extend(std::mem::take(&mut first));
        }

        let (body, watched) = (context.deferred(body), local("body"));
        let (run, run_blocking) = if self.updates {
            before.extend(quote!(let #watched = #runtime::WriteBody::new();));
            (quote!(#watched.run), quote!(#watched.run_blocking))
        } else {
            (quote!(#runtime::bypass), quote!(#runtime::bypass_blocking))
        };
        let run = if context.method.is_blocking() {
            let timing = borrow_at(
                &context.method.output,
                &quote!((&&#runtime::probe::Probe(&#outcome)).timing()),
            );
            after.extend(quote!(#runtime::probe::done(#timing);));
            quote!(#run_blocking(#body))
        } else {
            quote!(#run(#body).await)
        };
        let mut finish = quote!(#runtime::finish(&#ending, #outcome, || [#(#writes.end()),*]));
        if context.method.is_blocking() {
            // The runtime has to know, as it sends the writes, that the caller will block for them.
            finish = context.wait(&quote!(async { #finish }));
        }
        let (finish, deliver) =
            (context.or_exit(&quote!(return), &finish), context.wait(&quote!(#step)));
        quote!({
            #first
            #before
            let #step = {
                let #outcome = #run;
                {
                    use #runtime::probe::cases::*;
                    #after
                    let #ending = (&&#runtime::probe::Probe(&#outcome)).ending();
                    #finish
                }
            };
            #deliver
        })
    }
}

fn one(context: &Context, args: &Args, write: &Ident) -> Statements {
    let runtime = &context.runtime;
    let [outcome, returned] = ["outcome", "returned"].map(local);
    let versioned = args.options.version.is_some();
    let plan = match args.kind {
        Kind::Update => quote!(Update { versioned: #versioned }),
        _ if args.options.all.is_some() => quote!(Clear),
        _ if versioned => quote!(Delete),
        _ => quote!(Invalidate),
    };
    let options = quote!(&mut #write.options);
    let mut statements = context.options(args).on(&options, &options, &options);
    keys(context, args, write, &mut statements);
    if let Some(value) = &args.options.value {
        let (borrowed, changes) = (borrow(value), context.sees_changes(args, value));
        let time = if changes { Time::After } else { Time::First };
        context.place(&mut statements, time, value, &quote!(#write.value(#borrowed);));
    }
    let Statements { first, before, after } = statements;
    let region = borrow(&args.region);
    let region = if args.is_tag { quote!(tag_region(#region)) } else { quote!(region(#region)) };
    let cache = args.options.cache.iter().map(borrow);
    let new_row = args.options.new_row.as_ref().map(|_| quote!(#write.new_row();));
    let transactional = local("transactional");
    let failure = on_failure(context, args, write);
    let measure = context.lend_measure(&quote!(#write.region()));
    let (ret, counted) = if args.kind == Kind::Update && args.options.value.is_none() {
        let outcome = borrow_at(&context.method.output, &quote!(#outcome));
        (quote!(#write.returned(#outcome)), None)
    } else {
        // A query result may say that no row matched. It is understood only if an option reads it.
        let Options { value, version, when, .. } = &args.options;
        let mut options = args.keys().chain(value).chain(version).chain(when);
        let is_read = options.any(|option| context.method.ret_in(option).is_some());
        let counted = quote!(#write.wrote((&&#runtime::probe::Probe(#returned)).wrote().unwrap_or(#is_read)););
        (quote!((&&&#runtime::probe::Probe(&#outcome)).ret()), Some(counted))
    };
    Statements {
        first: quote! {
            let mut #write = #runtime::Write::new(#runtime::#region, #runtime::Plan::#plan);
            #(#write.cache(#cache);)*
            #new_row
            #write.transactional(#transactional);
            #measure
            #first
        },
        before,
        after: quote!(#write.with_ret(|#write| {
            if let #runtime::Option::Some(#returned) = #ret { #counted #after }
        }); #failure),
    }
}

/// A write that fails has no `ret`. If its key needs one, the user has to say what a failure clears.
fn on_failure(context: &Context, args: &Args, write: &Ident) -> Option<TokenStream> {
    let (runtime, outcome, error) = (&context.runtime, local("outcome"), local("error"));
    let Options { new_row, clear_on_error, clears_if, .. } = &args.options;
    let failure = quote!((&&#runtime::probe::Probe(&#outcome)).failure());
    if let Some(test) = clears_if {
        context.note_use_after_body(test);
        return Some(quote!(let #error = #failure; #write.clear_if(#error, #test);));
    }
    let key = args.keys().find(|key| context.method.ret_in(key).is_some())?;
    let check = if args.is_tag { quote!(tag_is_known) } else { quote!(key_is_known) };
    let failure = borrow_at(key, &failure);
    new_row
        .as_ref()
        .or(clear_on_error.as_ref())
        .is_none()
        .then(|| quote!(#runtime::probe::#check(#failure);))
}

fn keys(context: &Context, args: &Args, write: &Ident, statements: &mut Statements) {
    let (method, runtime) = (context.method, &context.runtime);
    let (expression, statement) = match (&args.options.key, &args.options.keys) {
        // The parts that do not use `ret` are copied before the body can move them.
        (Some(Expr::Tuple(tuple)), _)
            if tuple.elems.iter().any(|part| method.ret_in(part).is_some()) =>
        {
            let mut copies = Vec::new();
            for (index, part) in tuple.elems.iter().enumerate() {
                let (copy, borrowed) =
                    (Ident::new(&format!("{write}_key_{index}"), write.span()), borrow(part));
                let owned = quote!(#runtime::owned_key(#borrowed));
                if let Some(ret) = method.ret_in(part) {
                    context.note_use_after_body(part);
                    let late = super::options::with_ret(Some(&ret), &owned);
                    statements.after.extend(quote!(let #copy = #late;));
                } else {
                    statements.first.extend(quote!(let #copy = #owned;));
                }
                copies.push(copy);
            }
            return statements.after.extend(quote!(#write.owned_key((#(#copies,)*));));
        }
        (Some(key), _) => {
            let borrowed = borrow(key);
            (key, quote!(#write.key(#borrowed);))
        }
        (_, Some(keys)) => {
            let items = iterator(keys);
            (keys, quote!(#write.keys(#items);))
        }
        _ => return,
    };
    context.place(statements, Time::First, expression, &statement);
    // The body may change the key, as an insert that fills in an id does. Then both count.
    let lends_back =
        split(method.output.to_token_stream()).iter().any(|word| word == "&" || word == "'");
    if method.ret_in(expression).is_none()
        && !lends_back
        && method.uses(expression, |one| one.is_mut_reference)
    {
        context.place(statements, Time::After, expression, &statement);
    }
}
