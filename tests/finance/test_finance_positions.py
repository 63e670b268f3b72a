"""Values with thousands separators, beside a column that could swallow their digits."""

import pytest

from veilmul import InputError
from veilmul.finance import read_positions


@pytest.mark.parametrize("rows", ["USD,4,000\nGBP,250,hedge", "USD,-12,500.25\nGBP,2,500"])
def test_a_value_split_at_its_comma_is_refused(tmp_path, rows):
    (tmp_path / "book.csv").write_text(f"asset,value,note\n{rows}\n")
    with pytest.raises(InputError, match=r"row 2.*may be one number or two"):
        read_positions(tmp_path / "book.csv")


@pytest.mark.parametrize(
    ("rows", "values"),
    [('USD,"4,000.5",100\nGBP,2500,200', [4000.5, 2500]), ("USD,400,100\nGBP,250,7", [400, 250])],
)
def test_a_real_column_of_numbers_is_left_alone(tmp_path, rows, values):
    (tmp_path / "book.csv").write_text(f"asset,value,quantity\n{rows}\n")
    assert read_positions(tmp_path / "book.csv").tolist() == values
