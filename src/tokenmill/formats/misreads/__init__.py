"""The checks against misreading: signs that valid files would give other texts than their owner means.

Parsers report what they cannot parse. These checks refuse what a parser would accept, and `--as-is` turns them off.
Each message names the setting that removes the doubt.

- `names`: a test or validation split beside train.
- `cards`: a Hub dataset whose card asks for another way of reading.
- `quotes`: CSV and TSV whose quotes may mean something else.
- `texts`: text in UTF-16, and a text file that holds many documents.

Tables whose current rows cannot be told are refused in `formats/tables/`, which has to read their logs anyway.
"""
