"""`python ask_workbook.py FILE.xlsx` prints each sheet's rows as JSON. It runs in the readers' environment."""

import json
import sys

from openpyxl import load_workbook

print(json.dumps({sheet.title: list(sheet.values) for sheet in load_workbook(sys.argv[1])}))
