import unittest

from leap import is_leap


class LeapYears(unittest.TestCase):
    def test_every_fourth_year(self) -> None:
        self.assertTrue(is_leap(2024))
        self.assertFalse(is_leap(2023))

    def test_not_centuries(self) -> None:
        self.assertFalse(is_leap(1900))

    def test_every_fourth_century(self) -> None:
        self.assertTrue(is_leap(2000))
