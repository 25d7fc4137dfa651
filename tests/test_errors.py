import pytest

from polymoe import UserError


@pytest.mark.parametrize("args", [(), ("a",), ("a", "b"), (OSError("a"),)])
def test_a_user_error_takes_what_a_value_error_takes(args):
    assert str(UserError(*args)) == str(ValueError(*args))


def test_it_hides_the_password_in_an_error_that_it_wraps():
    assert str(UserError(OSError("mysql://user:secret@host/study"))) == "mysql://user:***@host/study"
