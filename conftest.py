"""The tests' options. pytest reads this file before it knows that the `cuda` in `--platform cuda` is not a path."""


def pytest_addoption(parser):
    parser.addoption("--platform", help="run only the tests that use this platform, and fail if it is absent")
    parser.addoption("--framework", help="give the `target` fixture this framework alone")
    parser.addoption("--update-support", action="store_true", help="rewrite the files in expected_support/")
