import pytest

from strata import NonFiniteError
from strata.core.request import Request
from strata.core.retry import Attempts

REQUEST = Request(tokens=[1, 2], max_new=10)


def test_a_request_with_no_token_is_retried_once_with_the_same_seed():
    attempts = Attempts(REQUEST, resume=False)
    first = attempts.request
    assert first.sampling.seed is not None
    assert attempts.again("nonfinite") and attempts.request == first
    with pytest.raises(NonFiniteError):
        attempts.again("nonfinite")


def test_a_started_reply_is_not_retried():
    attempts = Attempts(REQUEST, resume=False)
    attempts.tokens.append(7)
    assert not attempts.again("nonfinite")


def test_a_reply_is_resumed_once_even_after_a_retry():
    attempts = Attempts(REQUEST, resume=True)
    assert attempts.again("nonfinite")
    attempts.tokens += [7, 8]
    assert attempts.again("nonfinite")
    resumed = attempts.request
    assert (resumed.tokens, resumed.reply_from, resumed.max_new) == ([1, 2, 7, 8], 2, 8)
    assert (attempts.again("nonfinite"), attempts.retries) == (False, 2)
