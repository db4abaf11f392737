"""A server's log-probabilities on fixed text, and how far they lie from another server's."""

from msgspec import Struct


class PassageScores(Struct, frozen=True):
    """One passage and its greedy continuation, with an entry for each token but the first."""

    tokens: tuple[str, ...]
    logprobs: tuple[float, ...]
    top_tokens: tuple[str, ...]  # the likeliest in each place
    written: int  # so many of the last tokens are the server's own


class Fidelity(Struct, frozen=True):
    """How closely two servers agree on the same text."""

    tokens: int  # of fixed text
    top_agreement: float  # the share of places where both find the same token likeliest
    logprob_change: float  # the mean of the absolute changes, in nats
    perplexity_change: float  # a fraction; above zero is worse
    decode_logprob_change: float | None  # as `logprob_change`, over the continuations as far as they agree

    def __str__(self) -> str:
        agreement = f"the same top token in {self.top_agreement:.1%} of places"
        return f"{agreement}, and log-probabilities {self.logprob_change:.3f} apart"
