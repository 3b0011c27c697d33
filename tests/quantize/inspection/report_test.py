import base64
import dataclasses
import functools
import html.parser
import json
import pathlib
from xml.etree import ElementTree

import matplotlib
import tensorflow as tf

import quantize
from quantize.inspection import drawing
from tests.quantize.inspection_helpers import blobs, classifier, convert, converted, scratch

HOSTILE = "</pre><script>alert(1)</script>\"' onload=x {{7*7}} $\\frac{$ é"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.tags, self.texts = source, [], []
        self.feed(source)

    @classmethod
    def of(cls, comparison):
        path = pathlib.Path(scratch("report.html"))
        comparison.save_html(path)
        return cls(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append((*self.tags[-1], data.strip()))

    def text_of(self, tag, **attrs):
        return [text for t, own, text in self.texts if t == tag and attrs.items() <= own.items()]

    def all(self, tag):
        return [attrs for name, attrs in self.tags if name == tag]


@functools.cache
def harmed():
    model = classifier()
    _, path = convert(model, rules={"second": {"weight_bits": 2}})
    comparison = quantize.compare(model, path, blobs())
    return model, comparison, Page.of(comparison)


class ReportTest(tf.test.TestCase):
    def test_leads_with_the_verdict_and_the_worst_layer(self):
        _, comparison, page = harmed()
        self.assertEqual(page.text_of("h1"), ["The file is far from the float model"])
        self.assertEqual(page.text_of("a")[0], "second/MatMul")
        self.assertIn(f"{comparison.accuracy:.2%}", page.text_of("b"))
        self.assertLen(page.all("circle"), 5)

    def test_its_recipe_restores_the_accuracy(self):
        model, _, page = harmed()
        (recipe,) = page.text_of("pre", id="recipe")
        _, path = convert(model, rules=[*json.loads(recipe), ("second", {"weight_bits": 2})])
        mended = Page.of(quantize.compare(model, path, blobs(), layers=False))
        self.assertEqual(mended.text_of("h1"), ["The file is close to the float model"])

    def test_is_self_contained(self):
        page = harmed()[2]
        links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
        self.assertTrue(all(link.startswith(("data:", "#")) for link in links))
        self.assertEmpty(page.all("script") + page.all("link"))
        self.assertGreater(len(page.all("img")), 1)
        for image in page.all("img"):
            svg = ElementTree.fromstring(base64.b64decode(image["src"].partition(",")[2]))
            self.assertEndsWith(svg.tag, "svg")

    def test_hostile_names_stay_text(self):
        _, comparison, plain = harmed()
        rule = quantize.Rule("<script>'\"</pre>", weight_bits=8)
        layers = [
            dataclasses.replace(layer, name=HOSTILE, kernel=HOSTILE, rule=rule)
            for layer in comparison.layers
        ]
        page = Page.of(dataclasses.replace(comparison, path="<img src=x>", layers=tuple(layers)))
        self.assertEqual(*([(t, list(a)) for t, a in p.tags] for p in (page, plain)))
        self.assertEqual(page.text_of("a")[0], HOSTILE)
        self.assertEqual(json.loads(*page.text_of("pre", id="recipe")), [rule.to_json()])

    def test_a_notebook_gets_the_same_page_whatever_its_style(self):
        _, comparison, page = harmed()
        with matplotlib.rc_context({"axes.grid": True}):
            (frame,) = Page(comparison._repr_html_()).all("iframe")
            self.assertTrue(matplotlib.rcParams["axes.grid"])
        self.assertEqual(frame["srcdoc"], page.source)

    def test_constant_samples(self):
        model, _, path = converted()
        page = Page.of(quantize.compare(model, path, blobs(1)[0] * 0))
        self.assertNotIn("nan", "".join(text for *_, text in page.texts))

    def test_no_edge_runs_through_a_layer(self):
        sources = [(), (0,), (1,), (0, 2), (3,), (3,), (3,), (4, 5, 6), (0, 7)]
        points = drawing.draw(sources).points
        for row, own in enumerate(sources):
            for source in own:
                passed = [x for x, _ in points[source + 1 : row]]
                self.assertNotIn(points[source][0], passed)
