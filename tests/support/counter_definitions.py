"""Constructed counter definitions, saying the same in each of ROCm's three layouts."""

_LISTS = """\
rocprofiler-sdk:
  counters-schema-version: 1
  counters:
  - name: SQ_WAVES
    description: 'A text over
      two lines: with a colon'
    properties: []
    definitions:
    - architectures:
      - gfx9
      - gfx90a
      block: SQ
      event: 4
    - architectures:
      - gfx942
      block: SQ
      event: 5
  - name: OLD
    definitions:
    - architectures: [gfx9]
      block: TA
      event: 15
  - name: Twice
    definitions:
    - architectures: [gfx90a]
      expression: 2*SQ_WAVES
"""
_KEYS = """\
SQ_WAVES:
  architectures:
    gfx9/gfx90a:
      block: SQ
      event: 4
    gfx942:
      block: SQ
      event: 5
  description: A text
OLD:
  architectures:
    gfx9:
      block: TA
      event: 15
Twice:
  architectures:
    gfx90a:
      expression: 2*SQ_WAVES
"""
_TAGS = """\
<gfx9 base="gfx9">
  <metric name="OLD" block=TA event=15 descr="A text"></metric>
</gfx9>
<gfx90a>
  # <metric name="GONE" block=SQ event=9 descr="A comment"></metric>
  <metric name="SQ_WAVES" block=SQ event=4 descr="Fewer than <16, or event=7 > 2"></metric>
  <metric
    name="Twice"
    expr=2*SQ_WAVES
  ></metric>
</gfx90a>
<gfx940 base="gfx90a">
  <metric name="SQ_WAVES" block=SQ event=5 descr="Moved"></metric>
</gfx940>
<gfx942 base="gfx940"></gfx942>
"""
LAYOUTS = {
    "lists": ("share/rocprofiler-sdk/counter_defs.yaml", _LISTS),
    "keys": ("share/rocprofiler-sdk/counter_defs.yaml", _KEYS),
    "tags": ("lib/rocprofiler/gfx_metrics.xml", _TAGS),
}
