//! A call's worst case before it is sent, and its bill afterwards.

use std::sync::Arc;

use http::StatusCode;
use jiff::Timestamp;

use super::models::longest_reply;
use super::prices::{Ceiling, Offer};
use super::statement::{End, Progress, Stated, Used};
use super::{Kind, Order, PriceList, Statement};
use crate::policy::OnShortBudget;
use crate::quota::{Amount, Bill, Bound, Tokens, cost_of};

/// What a provider wraps a prompt in, and what it adds to explain tools or a schema.
const FRAMING: u64 = 128;
const TOOL_INSTRUCTIONS: u64 = 1024;
/// For a model whose context window is not known.
const LARGEST_CONTEXT: u64 = 2_000_000;
/// A reply shorter than this would be of no use, so the call is refused instead.
const LEAST_LIMIT: u64 = 64;

/// An order, priced as of when it was made.
#[derive(Clone)]
pub(crate) struct Quote {
    pub(crate) prices: Arc<PriceList>,
    pub(crate) seller: Option<&'static str>,
    pub(crate) order: Order,
    pub(crate) at: Timestamp,
}

impl Quote {
    /// `most_input` is the most tokens that the request's own text can make.
    pub(crate) fn bound(
        &self,
        most_input: u64,
        default_max_output: u64,
        when_short: OnShortBudget,
    ) -> Bound {
        let order = &self.order;
        if order.kind == Kind::Free {
            return Bound::default();
        }
        let choices = order.more_choices.saturating_add(1);
        let prompts = if order.kind == Kind::Batch { choices } else { 1 };
        let added = FRAMING + if order.has_tools { TOOL_INSTRUCTIONS } else { 0 };
        let input = most_input.saturating_add(added.saturating_mul(prompts));
        let mut ceiling = self.ceiling(input);
        ceiling.input = ceiling.input.saturating_mul(1 + u64::from(order.keeps_cache));
        let is_written =
            |model: &String| self.prices.written_cost(model, &Used::default()).is_some();
        if order.kind == Kind::Unknown && !order.model.as_ref().is_some_and(is_written) {
            // What it does with the model, such as training it, can cost far more than a reply.
            ceiling =
                Ceiling { longest_reply: None, ..ceiling.or_dearer(self.prices.of_unknown()) };
        }
        let context = ceiling.context.unwrap_or(LARGEST_CONTEXT);
        // A list of texts to embed, like a batch, fills the context many times over.
        let is_one_prompt = matches!(order.kind, Kind::Generation | Kind::Unknown) && choices == 1;
        let input_tokens = if is_one_prompt { input.min(context) } else { input };

        let longest = ceiling.longest_reply.unwrap_or(default_max_output);
        let output_limit = match order.kind {
            Kind::Embedding => 0,
            _ => order.output_limit.unwrap_or(longest).min(context),
        };
        let may_lower = match when_short {
            OnShortBudget::Refuse => false,
            OnShortBudget::AddLimit => order.output_limit.is_none(),
            OnShortBudget::LowerLimit => true,
        };
        Bound {
            input_tokens,
            // One billionth for each of the parts that a bill rounds up by itself.
            input_usd: match cost_of(input_tokens, ceiling.input) + ceiling.per_call {
                0 => 0,
                usd => usd + 2,
            },
            output_limit,
            choices,
            output_rate: ceiling.output,
            lowest_limit: (may_lower && !order.limit_routes.is_empty())
                .then_some(LEAST_LIMIT.max(order.least_limit)),
        }
    }

    pub(crate) fn bill(&self, status: StatusCode, statement: &Statement, held: Amount) -> Bill {
        let is_stated = statement.is_final() && statement.total() != Tokens::default();
        // Some gateways fill in zeros, but a reply that was cancelled can truly have used nothing.
        let means_zero = statement.cost.is_some() || statement.end != End::Open;
        match self.order.kind {
            Kind::Generation | Kind::Embedding
                if is_stated || (statement.is_final() && means_zero) =>
            {
                return self.as_stated(statement);
            }
            // A job that has only been taken on states zeros.
            Kind::Free | Kind::Unknown if is_stated => return self.as_stated(statement),
            Kind::Free => return Bill::default(),
            _ => {}
        }
        // After a timeout on the way, the model may well have run to the end.
        let is_timeout = matches!(status.as_u16(), 408 | 504 | 524);
        let has_failed_early = statement.has_failed() && statement.progress < Progress::Working;
        let made_nothing = (!status.is_success() || has_failed_early) && !is_timeout;
        if statement.stated == Stated::Nothing || statement.is_final() {
            return if made_nothing { Bill::default() } else { Bill::estimated(held) };
        }
        // The input is known. Of the output, all that was allowed may have been made.
        let mut assumed =
            Statement { cost: None, besides: statement.besides.clone(), ..Statement::default() };
        let output = statement.used.tokens.output.max(if made_nothing { 0 } else { held.output });
        assumed.used =
            Used { tokens: Tokens { output, ..statement.used.tokens }, ..statement.used };
        (assumed.model, assumed.tier) = (statement.model.clone(), statement.tier.clone());
        Bill { tokens_are_estimated: true, usd_is_estimated: true, ..self.as_stated(&assumed) }
    }

    /// Whether the model's price is known. If not, the price of an unknown model is charged.
    pub(crate) fn is_priced(&self, statement: &Statement) -> bool {
        statement.cost.is_some() || self.cost(None, statement, &Used::default()).is_some()
    }

    fn as_stated(&self, statement: &Statement) -> Bill {
        let tokens = statement.total();
        if self.order.kind == Kind::Unknown {
            // Which kind of token it counts is not known, so each is of the dearest.
            let ceiling = self.ceiling(tokens.input);
            let usd = cost_of(tokens.input, ceiling.input) + cost_of(tokens.output, ceiling.output);
            let usd = statement.cost.unwrap_or(usd + ceiling.per_call);
            return Bill {
                tokens,
                usd,
                tokens_are_estimated: false,
                usd_is_estimated: statement.cost.is_none(),
            };
        }
        let runs = statement.besides.iter().map(|(model, used)| (model.as_deref(), used));
        let runs = runs.chain(statement.helpers.iter().map(|(model, used)| (Some(*model), used)));
        let (mut listed, mut assumed) = (0_u64, None);
        for (model, used) in [(None, &statement.used)].into_iter().chain(runs) {
            match self.cost(model, statement, used) {
                Some(cost) => listed = listed.saturating_add(cost),
                None => *assumed.get_or_insert(0) += self.prices.unknown_cost(used),
            }
        }
        let for_keeping = self.cost_of_keeping(statement);
        listed = listed.saturating_add(for_keeping);
        let usd = match statement.cost {
            Some(stated) => stated.max(listed),
            None => listed.saturating_add(assumed.unwrap_or(0)),
        };
        let mut models = statement.model.iter().chain(&self.order.model);
        let has_surcharge = models.any(|model| {
            self.prices.surcharge(&self.offer(model, self.tier(statement)), self.at) > 1
        });
        let is_guessed =
            assumed.is_some() || has_surcharge || for_keeping != 0 || !statement.helpers.is_empty();
        let usd_is_estimated = is_guessed && statement.cost.is_none();
        Bill { tokens, usd, tokens_are_estimated: false, usd_is_estimated }
    }

    /// The table has no price for OpenAI's 12-hour cache. Its writes are charged a second time.
    fn cost_of_keeping(&self, statement: &Statement) -> u64 {
        let input = statement.used.tokens.input;
        let kept = statement.used.cache_write_12h.min(input);
        if kept == 0 {
            return 0;
        }
        // The rate goes by the size of the whole input.
        let tokens = Tokens { input, cache_write: input, ..Tokens::default() };
        let whole = self.cost(None, statement, &Used { tokens, ..Used::default() }).unwrap_or(0);
        (u128::from(whole) * u128::from(kept) / u128::from(input)) as u64
    }

    /// By the name in the reply before that in the request, and by the policy before the table.
    fn cost(&self, model: Option<&str>, statement: &Statement, used: &Used) -> Option<u64> {
        let names = match model {
            Some(own) => [Some(own), None],
            None => [statement.model.as_deref(), self.order.model.as_deref()],
        };
        let names = names.into_iter().flatten();
        let tier = self.tier(statement);
        (names.clone().find_map(|name| self.prices.written_cost(name, used))).or_else(|| {
            names
                .clone()
                .find_map(|name| self.prices.listed_cost(&self.offer(name, tier), used, self.at))
        })
    }

    fn tier<'a>(&'a self, statement: &'a Statement) -> Option<&'a String> {
        statement.tier.as_ref().or(self.order.tier.as_ref())
    }

    /// The dearest of all the models that may serve the call.
    fn ceiling(&self, input: u64) -> Ceiling {
        let named = self.order.model.as_ref().map(|model| self.ceiling_of(model, input));
        let others = self.order.fallbacks.iter().map(|model| self.ceiling_of(model, input));
        let is_unknown = self.order.fallbacks.is_empty() || self.order.kind == Kind::Batch;
        let first = named.or_else(|| is_unknown.then(|| self.prices.of_unknown()));
        first.into_iter().chain(others).reduce(Ceiling::or_dearer).unwrap_or_default()
    }

    fn ceiling_of(&self, model: &str, input: u64) -> Ceiling {
        // A call that asks for a cheaper tier can be served on the usual one.
        let tier = self.order.tier.as_ref().filter(|tier| *tier != "flex");
        // Speech and images are sold by the second or the piece, so their tokens are listed as free.
        let counts = |known: &Ceiling| {
            self.order.kind != Kind::Unknown
                || known.input + known.output != 0
                || self.prices.written_cost(model, &Used::default()).is_some()
        };
        let known = self.prices.ceiling(&self.offer(model, tier), input, self.at).filter(counts);
        let ceiling = known.unwrap_or_else(|| self.prices.of_unknown());
        Ceiling { longest_reply: ceiling.longest_reply.or_else(|| longest_reply(model)), ..ceiling }
    }

    fn offer(&self, model: &str, tier: Option<&String>) -> Offer {
        let is_batch = self.order.kind == Kind::Batch;
        Offer {
            seller: self.seller,
            model: model.into(),
            tier: tier.cloned(),
            is_batch,
            least_context: self.order.least_context,
        }
    }
}
