"""Qwen3-VL, and images as clients send them."""

import base64
import dataclasses
import functools
import http.server
import io
import sys
import threading

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import safetensors.numpy
import torch
import transformers

from callwright.serve import limits
from callwright.serve.api.app import create_app
from callwright.serve.api.service import Service
from callwright.serve.engine import EngineOptions, Request
from callwright.serve.engine.async_engine import AsyncEngine
from callwright.serve.engine.images import image_format
from callwright.serve.errors import RequestError
from callwright.serve.prompts import Conversation, Message, Picture, PromptBuilder
from callwright.serve.prompts.pictures import PictureReader
from callwright.serve.prompts.videos import read_video
from tests.checkpoints import IMAGE_TOKEN, reference_model, write_checkpoint
from tests.fixtures.templates import MINIMAL
from tests.serve.families.checks import (
    check_images,
    check_text,
    largest_gap,
    noise,
    reply_to,
    saved,
    start,
)
from tests.serve.families.videos import encoded, noise_frames
from tests.servers import HTTP, serving

RED, BLUE, WHITE = [255, 0, 0], [0, 0, 255], [255] * 3
BASE64 = base64.b64encode(saved(noise(256, 256))).decode()
URL = f"data:image/png;base64,{BASE64}"
SHOWN = "<|vision_start|>" + "<|image_pad|>" * 64 + "<|vision_end|>"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_vl_moe")
    # The published checkpoints keep each expert's matrices the other way round.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if ".experts." in name and tensor.shape in ((6, 80, 72), (6, 72, 40)):
            tensors[name] = np.ascontiguousarray(tensor.swapaxes(1, 2))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return start(folder, cache_tokens=2048)


@pytest.fixture(scope="module")
def prompts(engine, templates):
    return PromptBuilder(
        engine.checkpoint, engine.options, chat_template=templates("Qwen3-VL-Thinking")
    )


@pytest.fixture
def read(engine):
    def pixels(source, may_fetch=False):
        reader = PictureReader(engine.image_format, may_fetch=may_fetch)
        message = Message("user", pictures=[Picture(source)])
        return reader.read_all([message], ["user"], 2048).images[0].pixels

    return pixels


def test_text_matches_transformers(engine):
    check_text(engine)


def test_images_match_transformers(engine, prompts):
    check_images(engine, prompts)


def test_an_image_holds_up_only_its_own_request(engine, prompts, monkeypatch):
    encoder, released = engine.deployment.encoder, threading.Event()
    encode = encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda image: released.wait(60) and encode(image))
    shown = Message("user", "", pictures=[Picture(saved(noise(64, 64, seed=9)), 0)])
    slow = engine.submit(prompts.build(Conversation([shown])).request(max_tokens=1))
    quick = engine.submit(Request([5, 6, 7], max_tokens=3, ignore_eos=True))
    assert [one.request_id for _ in range(4) for one in engine.step()] == [quick] * 3
    released.set()
    outputs = []
    while not engine.is_idle:
        outputs += engine.step()
    assert [(one.request_id, one.error) for one in outputs] == [(slow, None)]


def bodies(in_result):
    """For each route, a body with an image between two texts."""

    def parts(kind, image):
        return [{"type": kind, "text": "A"}, image, {"type": kind, "text": "B"}]

    chat = parts("text", {"type": "image_url", "image_url": {"url": URL}})
    items = parts("input_text", {"type": "input_image", "image_url": URL})
    source = {"type": "base64", "media_type": "image/png", "data": BASE64}
    blocks = parts("text", {"type": "image", "source": source})
    return {
        "chat/completions": {
            "messages": [{"role": "tool" if in_result else "user", "content": chat}]
        },
        "responses": {
            "input": [
                {"type": "function_call_output", "output": items}
                if in_result
                else {"role": "user", "content": items}
            ]
        },
        "messages": {
            "messages": [
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "content": blocks}]
                    if in_result
                    else blocks,
                }
            ]
        },
    }


@pytest.mark.parametrize("in_result", [False, True])
def test_every_protocol_brings_an_image_to_the_model(engine, prompts, monkeypatch, in_result):
    seen, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda one, **how: seen.append(one) or submit(one, **how))
    app, async_engine, short = (
        create_app(),
        AsyncEngine(engine),
        {"max_tokens": 1, "max_output_tokens": 1},
    )
    app.state.service = Service(async_engine, prompts, 0)
    with serving(app) as url:
        for route, body in bodies(in_result).items():
            assert HTTP.post(f"{url}/v1/{route}", json=body | short).status_code == 200
            assert f"A{SHOWN}B" in engine.tokenizer.decode(seen[-1].prompt)
            np.testing.assert_array_equal(seen[-1].images[0].pixels, noise(256, 256))
        clip = f"data:video/x-matroska;base64,{base64.b64encode(encoded(noise_frames(4))).decode()}"
        for video in (
            {"type": "video_url", "video_url": {"url": clip}},
            {"type": "input_video", "input_video": {"data": clip.partition(",")[2]}},
        ):
            body = {"messages": [{"role": "tool" if in_result else "user", "content": [video]}]}
            assert HTTP.post(f"{url}/v1/chat/completions", json=body | short).status_code == 200
            np.testing.assert_array_equal(seen[-1].images[1].pixels, noise_frames(4)[2:])
    async_engine.stop()


@pytest.mark.parametrize("in_result", [False, True])
def test_text_only_refuses_an_image_only_in_the_newest_user_message(engine, templates, in_result):
    options = EngineOptions(text_only=True)
    assert image_format(engine.checkpoint, options) is None
    prompts = PromptBuilder(
        engine.checkpoint, options, chat_template=templates("Qwen3-VL-Thinking")
    )
    app, async_engine = create_app(), AsyncEngine(engine)
    short = {"max_tokens": 1, "max_output_tokens": 1}
    app.state.service = Service(async_engine, prompts, 0)
    with serving(app) as url:
        for route, body in bodies(in_result).items():
            response = HTTP.post(f"{url}/v1/{route}", json=body | short)
            assert response.status_code == (200 if in_result else 400)
            assert "reads only text" in response.text
    async_engine.stop()


def halves(mode="RGB"):
    pixels = np.full((256, 256, 3), RED, np.uint8)
    pixels[:, 128:] = BLUE
    return PIL.Image.fromarray(pixels).convert(mode)


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return saved(halves().rotate(90), "JPEG", exif=exif, quality=100)


@pytest.mark.parametrize(
    ("make", "left", "right"),
    [
        (lambda: saved(halves(), "WEBP", lossless=True), RED, BLUE),
        (lambda: saved(halves("CMYK"), "JPEG", quality=100), RED, BLUE),
        (turned, RED, BLUE),
        (lambda: saved(halves(), exif=b"Exif\0\0nonsense"), RED, BLUE),
        (lambda: saved(halves("L")), [76] * 3, [29] * 3),
        (
            lambda: saved(PIL.Image.fromarray(np.full((256, 256), 0x8000, np.uint16))),
            [128] * 3,
            [128] * 3,
        ),
        (lambda: saved(PIL.Image.new("RGBA", (256, 256), (0, 0, 0, 0))), WHITE, WHITE),
        (lambda: saved(PIL.Image.new("LA", (1, 1), (0, 128))), [127] * 3, [127] * 3),
        (lambda: saved(halves("P"), transparency=halves("P").getpixel((0, 0))), WHITE, BLUE),
    ],
    ids=[
        "webp",
        "cmyk",
        "exif",
        "bad exif",
        "grey",
        "16 bits",
        "clear",
        "one dim pixel",
        "palette",
    ],
)
def test_an_image_looks_as_a_viewer_shows_it(read, make, left, right):
    pixels = read(make())
    assert pixels.shape == (256, 256, 3)
    np.testing.assert_allclose(pixels[[20, 20, 230], [20, 230, 20]], [left, right, left], atol=3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"not an image", "not a PNG"),
        (lambda: saved(halves(), "GIF"), "not a PNG"),
        (lambda: saved(noise(99, 99))[:5000], "corrupt"),
        (lambda: saved(PIL.Image.new("1", (9000, 9000))), "image_pixels"),
        (lambda: saved(noise(1, 500)), "times as long"),
        (lambda: bytes(33 << 20), "image_bytes"),
        (lambda: "data:image/png;base64,A", "base64"),
        (lambda: "picture.png", "must be a data: URL"),
    ],
)
def test_a_bad_image_is_explained(read, make, cause):
    with pytest.raises(RequestError, match=cause):
        read(make())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_would(read, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = saved(noise(256, 288), exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(read(data), expected)


def test_more_images_than_the_context_holds_are_refused_before_all_are_decoded(prompts):
    pictures = [Picture(b"never reached")] + [Picture(saved(halves()))] * 40
    with pytest.raises(RequestError, match="prompt is too long"):
        prompts.build(Conversation([Message("user", pictures=pictures)]))


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_an_unreadable_image_in_the_history_becomes_a_note(engine, prompts, role):
    sources = [saved(halves(), "GIF"), URL, saved(noise(99, 99))[:5000], "https://a.invalid/a.png"]
    pictures = [Picture(source, offset) for offset, source in enumerate(sources, 1)]
    newest = Message("user", "F", pictures=[Picture(saved(halves()))])
    history = [Message(role, "ABCDE", pictures=pictures), Message("assistant", "So."), newest]
    prompt = prompts.build(Conversation(history))

    note, is_shown = "[An image was here, which you cannot be shown.]", role in ("user", "tool")
    text = engine.tokenizer.decode(prompt.tokens)
    assert f"A{note}B{SHOWN if is_shown else note}C{note}D{note}E" in text
    expected = [noise(256, 256), halves()] if is_shown else [halves()]
    np.testing.assert_array_equal([image.pixels for image in prompt.images], expected)
    causes = ["image 1 is not a PNG", "image 3 is corrupt", "image 4 is a link"]
    causes = causes if is_shown else [f"image {n} cannot be used" for n in (1, 2, 3, 4)]
    for found, cause in zip(prompt.diagnostics, causes, strict=True):
        assert (found.code, found.message[: len(cause)]) == ("content_left_out", cause)


def test_a_refused_image_does_not_end_the_conversation(prompts):
    sent = Message("user", pictures=[Picture(b"not an image")])
    for prefill in ([], [Message("assistant", "It shows")]):
        with pytest.raises(RequestError, match="not a PNG"):
            prompts.build(Conversation([sent, *prefill], continue_last=bool(prefill)))
    for later in (Message("user", "Never mind."), Message("tool", "RESULT")):
        assert len(prompts.build(Conversation([sent, later])).diagnostics) == 1


def test_a_template_that_shows_no_images_gets_notes(engine, tmp_path):
    (tmp_path / "text.jinja").write_text(MINIMAL)
    prompts = PromptBuilder(engine.checkpoint, chat_template=tmp_path / "text.jinja")
    assert prompts.build(Conversation([Message("tool", pictures=[Picture(URL)])])).diagnostics
    with pytest.raises(RequestError, match="chat template shows no image"):
        prompts.build(Conversation([Message("user", pictures=[Picture(URL)])]))


def test_a_large_image_in_wrapped_base64(read):
    wrapped = base64.encodebytes(saved(noise(512, 512))).decode().rstrip("=\n")
    np.testing.assert_array_equal(read(f"data:;base64,{wrapped}"), read(saved(noise(512, 512))))


def test_a_link_is_fetched_only_if_the_operator_allows_it(read, tmp_path):
    (tmp_path / "a.png").write_bytes(saved(halves()))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(RequestError, match="--fetch-images"):
            read(f"{url}/a.png")
        np.testing.assert_array_equal(read(f"{url}/a.png", may_fetch=True), halves())
        with pytest.raises(RequestError, match="404"):
            read(f"{url}/b.png", may_fetch=True)
        server.shutdown()


def test_a_video_matches_transformers(engine, prompts):
    frames = noise_frames(37)  # of which 7 are shown, so the last one is shown twice
    pictures = [Picture(encoded(frames), 2, is_video=True), Picture(saved(noise(256, 256)), 3)]
    prompt = prompts.build(Conversation([Message("user", "Is a?", pictures=pictures)]))
    asked = reply_to(prompt)
    (output,) = engine.generate([asked])

    sizes = {"shortest_edge": 4096, "longest_edge": 1 << 24}
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16}
    images = transformers.Qwen2VLImageProcessorPil(size=sizes, **halves)
    chosen = np.linspace(0, 36, 7).round().astype(int)[[*range(7), 6]]
    # transformers' video processor needs torchvision. Its patches are those of single frames.
    each = images(images=list(frames[chosen]), return_tensors="pt")["pixel_values"]
    pairs = each.reshape(4, 2, -1, 3, 2, 256)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
    times = transformers.Qwen3VLProcessor._calculate_timestamps(None, chosen, 10)
    group = "<|vision_start|>" + "<|video_pad|>" * 6 + "<|vision_end|>"
    shown = "".join(f"<{time:.1f} seconds>{group}" for time in times)
    assert f"Is{shown} {SHOWN}a?" in engine.tokenizer.decode(prompt.tokens)
    tokens = torch.tensor([[*asked.prompt, *(score.token for score in output.tokens)]])
    gap = largest_gap(
        *(reference_model(engine.checkpoint.folder), asked, output),
        **images(images=[noise(256, 256)], return_tensors="pt"),
        pixel_values_videos=pairs.reshape(-1, 3 * 2 * 256),
        video_grid_thw=torch.tensor([[4, 4, 6]]),
        mm_token_type_ids=(tokens == IMAGE_TOKEN) + 2 * (tokens == IMAGE_TOKEN + 2).int(),
    )
    assert gap < 1e-3


@pytest.mark.parametrize(
    "how",
    [
        {"container": "mp4", "codec": "libx264", "pixels": "yuv420p"},
        {"container": "mp4", "codec": "libx264", "pixels": "yuv420p", "turn": -90},
        {"container": "webm", "codec": "libvpx-vp9", "pixels": "yuv420p"},
        {"container": "avi", "codec": "mpeg4", "pixels": "yuv420p"},
        {"container": "gif", "codec": "gif", "pixels": "rgb8"},
    ],
    ids=str,
)
def test_a_video_looks_as_a_player_shows_it_within_its_tokens(engine, how):
    frame = np.asarray(halves().rotate(-how.get("turn", 0)))
    form = dataclasses.replace(engine.image_format, video_tokens=48)
    shown = read_video(encoded([frame] * 31, **how), form)
    assert [text for text, _ in shown] == ["<0.3 seconds>", "<1.5 seconds>", "<2.7 seconds>"]
    assert [image.pixels.shape for _, image in shown] == [(2, 128, 128, 3)] * 3
    np.testing.assert_allclose(shown[-1][1].pixels[0, 20, [20, 100]], [RED, BLUE], atol=6)


@pytest.mark.parametrize("how", [("webm", "libvpx-vp9"), ("mp4", "libx264")])
def test_a_recording_whose_rate_varies_is_seen_evenly_in_time(engine, how):
    ticks = [*range(0, 1000, 10), *range(1000, 8001, 250)]
    data = encoded(noise_frames(len(ticks), 32, 32), 1000, *how, "yuv420p", ticks=ticks)
    times = [float(text[1:4]) for text, _ in read_video(data, engine.image_format)]
    np.testing.assert_allclose(times, np.linspace(0.25, 7.75, 8), atol=0.15)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"not a video", "is not MP4"),
        (lambda: b"ffconcat version 1.0\nfile 'a.mkv'\n", "is not MP4"),
        (
            lambda: encoded(noise_frames(9), container="mp4", codec="mpeg4", pixels="yuv420p")[
                :900
            ],
            "corrupt",
        ),
        (lambda: encoded(noise_frames(21)), "video_frames"),
        (lambda: encoded(noise_frames(2, 128, 128)), "video_pixels"),
    ],
)
def test_a_bad_video_is_explained(prompts, monkeypatch, make, cause):
    low = dataclasses.replace(limits.LIMITS, video_frames=20, video_pixels=10_000)
    monkeypatch.setattr(limits, "LIMITS", low)
    sent = Message("user", pictures=[Picture(make(), is_video=True)])
    with pytest.raises(RequestError, match=f"video 1 .*{cause}"):
        prompts.build(Conversation([sent]))
    later = prompts.build(Conversation([sent, Message("user", "Never mind.")]))
    assert cause in later.diagnostics[0].message


def test_without_pyav_a_video_names_the_extra(prompts, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"callwright\[video\]"):
        prompts.build(Conversation([Message("user", pictures=[Picture(b"x", is_video=True)])]))
