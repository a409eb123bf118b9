"""A report as JUnit XML: one test case, which fails unless the verdict is a pass."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

from gradaudit._report.content import Content


def render(content: Content, path: Path) -> str:
    """The case is named after its file too: GitLab keeps only one of the cases of one name."""
    from gradaudit._native import core

    fields = json.loads(content.json)
    failed = content.verdict != "pass"
    counts = {"tests": "1", "failures": str(int(failed)), "errors": "0"}
    suites = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(suites, "testsuite", counts, name="gradaudit", skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    for name in ("verdict", "bitwise", "sensitivity"):
        value = json.dumps(fields[name]).strip('"')
        ElementTree.SubElement(properties, "property", name=name, value=value)
    title = content.headline.partition(": ")[0]
    name = core.printable(f"{fields['subject']['train']}: {title} ({os.path.relpath(path)})")
    case = ElementTree.SubElement(suite, "testcase", classname="gradaudit", name=name)
    if failed:
        kind = (fields["findings"][0]["cause"] if fields["findings"] else None) or content.verdict
        body = ElementTree.SubElement(case, "failure", type=kind, message=content.headline)
    else:
        body = ElementTree.SubElement(case, "system-out")
    body.text = content.text
    ElementTree.indent(suites)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(suites, "unicode")
