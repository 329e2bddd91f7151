"""Peak memory of a short run on 1,000 and on 10,000 different images, for each way to store them.

Each run is a process of its own, with a tiny random model, so that the data's share shows.
"""

import argparse
import base64
import json
import re
import subprocess
import sys
import tempfile
import time
import zlib
from io import BytesIO
from pathlib import Path

FORMS = {
    "paths": "paths.jsonl",
    "parquet": "bytes.parquet",
    "jsonl": "urls.jsonl",
    "arrow": "saved",
}
ROW = {"prompt": "What does the picture show?"}


def photos(count):
    """JPEG files of 640 x 480 pixels and about 60 kB."""
    import numpy
    from PIL import Image

    for seed in range(count):
        noise = numpy.random.default_rng(seed).integers(0, 256, (60, 80, 3), "uint8")
        Image.fromarray(noise).resize((640, 480)).save(buffer := BytesIO(), "JPEG", quality=72)
        yield buffer.getvalue()


def write(folder, files, form):
    """With each library's defaults, so a Parquet file has all its rows in one group."""
    path = folder / FORMS[form]
    if form == "arrow":
        import datasets

        features = datasets.Features(prompt=datasets.Value("string"), image=datasets.Image())
        cells = {"prompt": [ROW["prompt"]] * len(files), "image": files}
        datasets.Dataset.from_dict(cells, features).save_to_disk(path)
    elif form == "parquet":
        import pyarrow
        from pyarrow import parquet

        rows = [ROW | {"images": [{"bytes": data}]} for data in files]
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        with path.open("w") as file:
            for number, data in enumerate(files):
                if form == "paths":
                    (folder / (image := f"{number}.jpg")).write_bytes(data)
                else:
                    image = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
                file.write(json.dumps(ROW | {"image": image}) + "\n")
    return path


def run(model, data):
    import baton
    from baton.loops import prompt_data

    load, seconds = prompt_data.load_prompts, []

    def timed(*arguments, **keywords):
        start = time.perf_counter()
        prompts = load(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
        return prompts

    prompt_data.load_prompts = timed
    baton.train(
        {
            "model.path": model,
            "data.train": data,
            "reward.function": lambda response: zlib.crc32(response.encode()) / 2**32,
            "reward.workers": 0,
            "rollout.group_size": 4,
            "rollout.max_response_tokens": 8,
            "train.prompts_per_step": 8,
            "train.steps": 4,
            "output_dir": f"{data}-run",
        }
    )
    # Unlike ru_maxrss, this does not begin at the parent's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps({"peak": int(peak[1]) * 1024, "load": sum(seconds)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--counts", nargs="+", type=int, default=[1000, 10000])
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        return run(*args.run)
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    import vision

    files = list(photos(max(args.counts)))
    print(
        "| Stored as | Images | Their bytes, MB | Peak memory, MB | Loading, s |\n"
        + "|---" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as root:
        model = vision.save(Path(root, "model"), "qwen2_5_vl")
        for form, count in ((form, count) for form in args.forms for count in args.counts):
            with tempfile.TemporaryDirectory() as folder:
                data = write(Path(folder), files[:count], form)
                command = [sys.executable, __file__, "--run", model, data]
                output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
            found, size = json.loads(output.splitlines()[-1]), sum(map(len, files[:count]))
            cells = f"{size / 1e6:,.0f} | {found['peak'] / 1e6:,.0f} | {found['load']:.1f}"
            print(f"| {form} | {count:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
