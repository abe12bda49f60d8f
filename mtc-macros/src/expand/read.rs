//! `#[cached_read]`

use proc_macro2::TokenStream;
use quote::quote;

use super::context::{Context, Statements, borrow, local};
use crate::args::Args;

pub fn expand(
    context: &Context,
    args: &Args,
    body: &TokenStream,
    early: &mut TokenStream,
) -> TokenStream {
    let (runtime, output) = (&context.runtime, &context.method.output);
    let [region, options, step, outcome, returned] =
        ["region", "options", "step", "outcome", "returned"].map(local);
    let Statements { before, after } = context.options(args, &quote!(#options));
    let named_region = borrow(&args.region);
    let mutable = (!before.is_empty()).then(|| quote!(mut));
    let mut setup = quote! {
        let #region = #runtime::region(#named_region);
        let #mutable #options = #runtime::Options::new();
        #before
    };
    let (mut key, mut cache) = (borrow(&args.key), args.options.cache.as_ref().map(borrow));
    if context.ahead {
        let [owned_key, owned_cache] = ["key", "cache"].map(local);
        setup.extend(quote!(let #owned_key = #runtime::key_in(#region, #key);));
        key = quote!(&#owned_key);
        if let Some(cache) = &mut cache {
            setup.extend(quote!(let #owned_cache = #runtime::Cache::clone(#cache);));
            *cache = quote!(&#owned_cache);
        }
        early.extend(std::mem::take(&mut setup));
    }
    let cache =
        cache.map_or(quote!(#runtime::Option::None), |cache| quote!(#runtime::named(#cache)));

    let loader = context.deferred(body);
    let (resolve, run) = if context.method.is_blocking() {
        (quote!(#step.resolve_blocking()), quote!(#runtime::body_blocking(#loader)))
    } else {
        (quote!(#step.resolve().await), quote!(#step.run(#loader).await))
    };
    let from_l1 = context
        .or_return(&quote!(#runtime::read::<_, _, #output, _>(#region, #cache, #key, #options)));
    let from_elsewhere = context.or_return(&resolve);
    let finish =
        context.or_return(&quote!(#step.finish(#outcome, |#returned, #options| { #after })));
    let store = context.wait(&quote!(#step.store()));
    quote!({
        #setup
        let #step = #from_l1;
        let #step = #from_elsewhere;
        let #step = {
            let #outcome = #run;
            #finish
        };
        #store
    })
}
