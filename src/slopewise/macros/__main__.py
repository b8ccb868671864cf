import sys

from slopewise.macros.render import render_sql

sys.stdout.buffer.write(render_sql().encode())
