"""From tokens to responses, and from responses to one loss."""

from torch import Tensor, segment_reduce

from baton.config import Aggregation


def per_response(values: Tensor, lengths: Tensor, reduction: str) -> Tensor:
    """Each token gets its response's sum, mean or max. The responses lie end to end."""
    # Checking the lengths would wait for the device.
    reduced = segment_reduce(values, reduction, lengths=lengths, unsafe=True)
    return reduced.repeat_interleave(lengths, output_size=len(values))


def response_weights(lengths: Tensor, aggregation: Aggregation, max_length: int) -> Tensor:
    """What each response's token losses are multiplied by before they are summed.

    `lengths` counts the trained tokens of every response of the update. The denominators are
    known before any forward pass, so the split into micro-batches cannot change the gradient.
    """
    present = (lengths > 0).double()
    responses = present.sum().clamp(min=1)
    match aggregation:
        case "token-mean":
            return present / lengths.sum().clamp(min=1)
        case "token-sum":
            return present
        case "seq-mean-token-mean":
            return present / (responses * lengths.clamp(min=1))
        case "seq-mean-token-sum":
            return present / responses
        case "seq-mean-token-sum-norm":
            return present / (responses * max_length)
