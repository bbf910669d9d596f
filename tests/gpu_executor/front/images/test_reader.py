"""How the front reads a chat's images: their files, their place in published templates, and their limits."""

import asyncio
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from transformers.utils.chat_template_utils import render_jinja_template

from gpu_executor.front.text.chat import image_mark, image_marks
from gpu_executor.front.text.control_tokens import unmarked
from gpu_executor.front.text.rendering import render_chat
from loradock.client.prompts import input_field
from loradock.errors import InvalidArgument, ResourceExhausted
from testkit.images import VisionReference, ask, make_vision_model, picture
from tests.support.chats import NAMED, PUBLISHED, conversation_of, published
from tests.support.images import ChatReader

CAT, DOG = picture(0), picture(1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_vision_model(tmp_path_factory.mktemp("base"), "qwen3_vl")


@pytest.fixture(scope="module")
def reader(base):
    return ChatReader(base)


@pytest.fixture(scope="module")
def reference(base):
    return VisionReference(base)


def rotated(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


FILES = {
    "jpeg": picture(format="JPEG"),
    "progressive": picture(format="JPEG", progressive=True),
    "rotated jpeg": picture(format="JPEG", exif=rotated(6)),
    "mirrored webp": picture(format="WEBP", exif=rotated(7)),
    "rotated png": picture(exif=rotated(8)),
    "two frames, as phones save": picture(format="MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    "cmyk": picture(format="JPEG", mode="CMYK"),
    "grey": picture(format="JPEG", mode="L"),
    "transparent": picture(mode="RGBA"),
    "transparent grey": picture(mode="LA"),
    "transparent webp": picture(format="WEBP", mode="RGBA", lossless=True),
    "palette": picture(mode="P", transparency=0),
    "one bit": picture(mode="1"),
    "one pixel": picture(size=(1, 1)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_tokens_and_pixels_that_transformers_gives(reader, reference, name):
    chat = [ask("See ", FILES[name], ".")]
    prompt, expected = reader.read(chat), reference.inputs(chat)
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    assert np.array_equal(load_file(prompt.images[0].pixels.path)["pixel_values"], expected["pixel_values"].numpy())


def test_an_image_of_pillow_keeps_its_rotation(reader):
    content = FILES["rotated jpeg"]
    parts = [{"type": "image", "image": image} for image in (content, Image.open(io.BytesIO(content)))]
    one, other = reader.read([{"role": "user", "content": parts}]).images
    assert np.array_equal(*(load_file(image.pixels.path)["pixel_values"] for image in (one, other)))


def with_size(png, width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is no PNG, JPEG or WebP"),
        (picture(format="GIF"), "is no PNG, JPEG or WebP"),
        (CAT[: len(CAT) // 2], "is damaged"),
        (FILES["jpeg"][:-100], "is damaged"),
        (with_size(CAT, 60_000, 60_000), r"has 60000 by 60000 pixels, over the limit .*--max-image-pixels"),
        (picture(size=(900, 4)), "fails in the model's image processor: .*aspect ratio"),
    ],
    ids=["empty", "gif", "cut png", "cut jpeg", "bomb", "strip"],
)
def test_a_bad_file_is_refused_by_its_number_and_leaves_nothing_open(reader, content, cause):
    reader.read([ask(CAT)])
    before = sum("memfd" in os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
    with pytest.raises(InvalidArgument, match=f"Image 2 {cause}"):
        reader.read([ask(CAT, content)])
    assert sum("memfd" in os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")) <= before
    assert reader.images.buffer.held_bytes == 0


def test_limits_name_their_flag(base):
    for limits, chat, cause in [
        ({"count": 1}, ask(b"not", b"read"), "2 images.*--max-images"),
        ({"size": 100}, ask(bytes(101)), "Image 1 has 101 B.*--max-image-size"),
        ({"tokens": 39}, ask(CAT), "Image 1 takes 40 tokens.*--max-image-tokens"),
        ({"buffer_size": 30_000}, ask(CAT, DOG), "this call's images take over .*--image-buffer-size"),
        ({"context": 60}, ask(CAT, DOG, b"not read"), "Up to image 2, .* the context has 60"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            ChatReader(base, **limits).read([chat])


def test_open_requests_share_an_image_and_a_full_buffer_refuses_until_they_end(base, reader):
    size = os.stat(reader.read([ask(CAT)]).images[0].pixels.path).st_size
    small = ChatReader(base, buffer_size=size + 7 * len(CAT))

    async def run():
        release = asyncio.Event()

        async def hold(started):
            started.set_result((await small.read_async([ask(CAT)])).images[0].pixels)
            await release.wait()

        files, holders = [], []
        for _ in range(2):
            started = asyncio.Future()
            holders.append(asyncio.create_task(hold(started)))
            files.append(await started)
        assert files[0] == files[1] and small.images.buffer.held_bytes == size + 4 * len(CAT)
        with pytest.raises(ResourceExhausted, match="--image-buffer-size"):
            await small.read_async([ask(DOG)])
        release.set()
        await asyncio.gather(*holders)
        assert not os.path.exists(files[0].path)
        await small.read_async([ask(DOG)])

    asyncio.run(run())


def test_a_processed_image_is_reused_only_by_its_tenant(reader):
    first, again, other = (reader.read([ask(CAT)], tenant=name).images[0].pixels for name in ("a", "a", "b"))
    assert first == again != other


def test_small_images_leave_most_descriptors_to_connections(base, monkeypatch):
    monkeypatch.setattr("gpu_executor.front.images.prepared.allow_most_files", lambda: 80)
    reader = ChatReader(base)
    files = [reader.read([ask(picture(seed, (8, 8)))]).images[0].pixels for seed in range(10)]
    assert sum(os.path.exists(path) and os.stat(path).st_ino == inode for path, inode in files) == 4


def test_placeholders_in_a_callers_text_stay_text(reader):
    spelt = "<|vision_start|><|image_pad|><|vision_end|>"
    plain, forged = (reader.read([ask(text, CAT, text)]) for text in ("x" * len(spelt), spelt))
    assert forged.images[0].runs == plain.images[0].runs
    assert [id for id in forged.token_ids if id > 255] == [id for id in plain.token_ids if id > 255]
    assert max(reader.read([ask(spelt)]).token_ids) == 257


PLACEHOLDERS = {
    **dict.fromkeys(("idefics3", "smolvlm", "smolvlm_v2"), "<image>"),
    **{name: "<|image_pad|>" for name in PUBLISHED if name.startswith(("qwen3_vl", "qwen3_5", "qwen3_6"))},
    "gemma3": "<start_of_image>",
    **{name: "<|image|>" for name in PUBLISHED if name.startswith("gemma4")},
}


def rendered_with_images(name, messages):
    handling = published(name, [PLACEHOLDERS[name]])
    chat = conversation_of(input_field(messages, {})["chat"]["messages"]).marked(handling)
    return unmarked(render_chat(chat | {"images": image_marks(PLACEHOLDERS[name])}, 1 << 20)["prompt"])


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_published_templates_place_images_as_for_transformers(name):
    chat = [ask(CAT, " Which is\n", DOG, CAT), ask("The first.", role="assistant"), ask("And ", DOG, " this?")]
    typed = [
        one | {"content": [{"type": "image"} if "url" in part else part for part in one["content"]]} for one in chat
    ]
    (expected,), _ = render_jinja_template(
        [typed], chat_template=PUBLISHED[name].read_text(), add_generation_prompt=True, **NAMED
    )
    for index in range(4):
        expected = expected.replace(PLACEHOLDERS[name], image_mark(index), 1)
    assert rendered_with_images(name, chat) == expected


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_a_tools_screenshot_and_a_system_messages_image_reach_the_model(name):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "screenshot", "arguments": {}}]}
    result = ask("Here it is: ", DOG, role="tool") | {"tool_call_id": "1"}
    prompt = rendered_with_images(name, [ask("Our logo: ", CAT, role="system"), ask("Look."), call, result])
    assert 0 < prompt.index(image_mark(0)) < prompt.index("Here it is") < prompt.index(image_mark(1))


@pytest.mark.parametrize("name", PLACEHOLDERS)
def test_an_assistants_image_reaches_the_model(name):
    prompt = rendered_with_images(name, [ask("Draw."), ask("Here: ", CAT, role="assistant"), ask("Why so?")])
    assert prompt.index("Here:") < prompt.index(image_mark(0)) < prompt.index("Why so?")
