"""Other libraries, each the real one."""

from support import python


def test_none_of_them_is_imported_or_needed():
    result = python(
        "-c",
        "import sys; sys.modules['threadpoolctl'] = None; import pytbbobs\n"
        "names = 'anyio cffi dask gevent ipykernel joblib numba numpy plotly trio'.split()\n"
        "print(set(names) & set(sys.modules))",
    )
    assert result.stdout == "set()\n"
