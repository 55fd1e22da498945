"""Renders a Hugging Face model card. Text from the model file is escaped, and none of it is in the front matter."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from cgan_base.errors import make_printable
from cgan_data.conditions import SpatialCondition
from cgan_data.images.transforms import describe_shape
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.hub import is_hub_url
from cgan_serve.model_file.provenance import read_provenance

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
"""The characters that can start inline markup, an automatic link or an emoji, or end a table cell."""

_TEMPLATE = """\
---
library_name: cgan
pipeline_tag: {pipeline_tag}
tags:
- gan
- conditional-gan
- onnx
- synthetic-data
---

# {title}

This is the generator of a conditional GAN, as one ONNX file. It generates {shape} images from {condition}.

## Usage

With cgan and its extras `cpu` and `hub` installed:

```python
from cgan_serve import Sampler

sampler = Sampler("{url}")
images = sampler.sample({arguments}, seed=7)
```

The file uses only standard ONNX operators, so it also runs in ONNX Runtime without cgan.

{tensor_table}

## Training

{training}
{class_section}
## Limitations

The images are synthetic. They inherit the biases of the training data, and may closely resemble training images.
`cgan eval` measures label accuracy, diversity and memorization against the real data.
"""


def render_model_card(model: ModelFile) -> str:
    metadata, provenance = model.metadata, read_provenance(model)
    file_name = PurePath(model.name).name
    if not re.fullmatch(r"[\w .=+-]+\.onnx", file_name):  # It is quoted in a code block, where nothing can be escaped.
        file_name = "model.onnx"
    has_safe_url = is_hub_url(model.name) and re.fullmatch(r"[\w .=+:/@-]+", model.name)
    specs = {"Input": metadata.inputs, "Output": [metadata.output]}
    tensor_rows = [
        *(
            (f"{role} {spec.name}", f"{spec.dtype} ({', '.join(map(str, ('N', *spec.shape)))})")
            for role in specs
            for spec in specs[role]
        ),
        ("Output layout", metadata.layout),
        ("Noise", metadata.noise.distribution),
        ("Default truncation", metadata.noise.truncation or "none"),
        ("Target and precision", f"{metadata.target}, {metadata.precision}"),
        ("cgan checksum", model.sha256),
    ]
    training = "The file does not record how it was trained."
    if provenance:
        rows = [(key.capitalize(), value) for key, value in provenance.describe().items()]
        training = _render_table(("Property", "Value"), rows)
    return _TEMPLATE.format(
        pipeline_tag="image-to-image"
        if isinstance(metadata.condition, SpatialCondition)
        else "unconditional-image-generation",
        title=_escape_markdown(file_name.removesuffix(".onnx")),
        shape=describe_shape(metadata.shape),
        condition=f"noise and {metadata.input_condition.noun}",
        url=model.name if has_safe_url else f"hf://OWNER/REPO/{file_name}",
        arguments="inputs=inputs" if metadata.condition else "sampler.classes",
        tensor_table=_render_table(("Property", "Value"), tensor_rows),
        training=training,
        class_section=_render_class_section(metadata.classes, provenance.images_per_class if provenance else None),
    )


def _render_class_section(classes: Sequence[str], image_counts: Sequence[int] | None) -> str:
    if not classes:
        return ""
    columns: dict[str, Iterable[object]] = {"Label": range(len(classes)), "Class": classes}
    if image_counts:
        columns["Training images"] = (f"{count:,}" for count in image_counts)
    return f"\n## Classes\n\n{_render_table(list(columns), zip(*columns.values(), strict=True))}\n"


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [header, ["---"] * len(header), *([_escape_markdown(str(value)) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", make_printable(text))
