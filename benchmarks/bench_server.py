"""What the server costs on top of `LLM`, and whether its memory stays flat. It runs as its own process on 127.0.0.1."""

import contextlib
import http.client
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import dlmfast
from dlmfast import bundled
from dlmfast.bench.comparison import Comparison
from dlmfast.models.synthetic import RandomWeights, llada_config

pytest.importorskip("fastapi")

TINY = Path(__file__).parents[1] / "tests" / "data" / "checkpoints" / "llada-tiny"
CLIENTS = 16


class Clients:
    """Each client keeps one connection, and sends its next request when it has read the last answer."""

    def __init__(self, port, pool):
        self.port, self.pool, self.own, self.first_text = port, pool, threading.local(), []

    def ask_all(self, bodies):
        return list(self.pool.map(self.ask, bodies))

    def ask(self, body):
        """A body with "drop" is abandoned at its first text."""
        if not hasattr(self.own, "connection"):
            self.own.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        fields = {name: value for name, value in body.items() if name != "drop"}
        started, text = time.perf_counter(), ""
        self.own.connection.request("POST", "/v1/chat/completions", json.dumps(fields).encode())
        response = self.own.connection.getresponse()
        assert response.status == 200, response.read()
        if not body.get("stream"):
            return json.load(response)["choices"][0]["message"]["content"]
        for line in response:
            piece = json.loads(line[6:])["choices"][0]["delta"]["content"] if line.startswith(b"data: {") else ""
            if piece and not text:
                self.first_text.append(time.perf_counter() - started)
                if body.get("drop"):
                    self.own.connection.close()
                    break
            text += piece
        return text

    def metric(self, name):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET", "/metrics")
            found = re.search(rf"^{re.escape(name)} (.*)", connection.getresponse().read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0.0


@contextlib.contextmanager
def serving(model, device):
    command = [sys.executable, "-m", "dlmfast", "serve", "--port", "0", "--model", model, "--device", str(device)]
    env = {name: value for name, value in os.environ.items() if name != "DLMFAST_API_KEY"} | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", process.stderr.readline())[1])
            with ThreadPoolExecutor(CLIENTS) as pool:
                yield Clients(port, pool)
        finally:
            process.terminate()


def random_checkpoint(folder):
    """Sized so that a pass on one CPU core takes about as long as one of LLaDA-8B on an H100."""
    config = llada_config(192, 2, 3, 512, 512) | {"mask_token_id": 495, "eos_token_id": 494}
    weights = RandomWeights(config, torch.device("cpu"), torch.float32)
    save_file({name: weights.tensor(name) for name in weights.shapes}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, folder)
    return str(folder)


def time_on_one_thread(function, clock):
    threads, started = torch.get_num_threads(), clock()
    torch.set_num_threads(1)
    try:
        function()
    finally:
        torch.set_num_threads(threads)
    return clock() - started


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("case", ["random model", "bundled model"])
def test_throughput(run_comparison, keep, tmp_path, device, tiny, case):
    """The bundled model is the hard case: a whole answer takes it about as long as HTTP takes to carry it."""
    if case == "random model":
        model, count, length = random_checkpoint(tmp_path), 64, 64
        conversations = [user(f"Question {i}: why is the sky blue?") for i in range(4 if tiny else count)]
        options = {"block_length": 32, "policy": "topk:k=4", "eos_id": []}
    else:
        model, count, length = bundled.NAME, 128, bundled.SUDOKU_LENGTH
        conversations, options = [user(bundled.EXAMPLE)] * (4 if tiny else count), {}
    llm = dlmfast.LLM(model, device=device)
    bodies = [{"messages": messages, "max_tokens": length, **options} for messages in conversations]
    streamed = [body | {"stream": True} for body in bodies]

    def directly():
        return [output.text for output in llm.chat(conversations, gen_length=length, use_tqdm=False, **options)]

    with serving(model, device) as clients:
        assert clients.ask_all(bodies) == clients.ask_all(streamed) == directly()
        variants = {
            "server": lambda: clients.ask_all(bodies),
            "server, streaming": lambda: clients.ask_all(streamed),
            "LLM": directly,
        }
        clients.first_text.clear()
        comparison = Comparison("server", {"case": case, "requests": len(bodies)}, variants, device, rounds=9)
        run_comparison(comparison, warm_up=False)
        loaded, clients.first_text = clients.first_text, []
        for body in streamed[:16]:
            clients.ask(body)
        seconds = {
            "first text, alone": statistics.median(clients.first_text),
            f"first text, {CLIENTS} clients": statistics.median(loaded),
        }
        # Processor time tells the server's cost on a busy machine too, where wall times do not.
        for name, variant in variants.items():
            clock = time.process_time if name == "LLM" else lambda: clients.metric("process_cpu_seconds_total")
            seconds[f"processor time, {name}"] = time_on_one_thread(variant, clock)
    keep({"group": "server latency", "case": case, "device": device.type, "seconds": seconds})
    figures = {name: f"{value * 1e3:.1f} ms" for name, value in (comparison.seconds | seconds).items()}
    print(f"\n{case}, {len(bodies)} requests: {figures}")


@pytest.mark.skipif(sys.platform != "linux", reason="/metrics reports the process's memory on Linux only")
def test_memory(benchmark, keep, device, tiny):
    """Resident memory after 1,000 and after 10,000 requests. Every tenth client leaves at its first text."""
    ordinary = {"messages": user("Hello"), "policy": "topk:k=4", "max_tokens": 8, "eos_id": []}
    dropped = ordinary | {"block_length": 4, "max_tokens": 64, "drop": True}
    tenth = [
        (dropped if i % 10 == 1 else ordinary) | {"stream": bool(i % 2), "seed": i, "temperature": i % 3 / 2}
        for i in range(10 if tiny else 1000)
    ]
    with serving(str(TINY), device) as clients:

        def resident_after_each_tenth():
            return [clients.ask_all(tenth) and clients.metric("process_resident_memory_bytes") for _ in range(10)]

        sizes = benchmark.pedantic(resident_after_each_tenth, rounds=1)
        aborted = clients.metric('dlmfast_answers_total{finish_reason="abort"}')
    assert aborted >= len(tenth) / 2
    keep({"group": "server", "case": "memory", "device": device.type, "bytes": {"first": sizes[0], "last": sizes[-1]}})
    print(f"\nresident MB after each tenth: {[round(size / 1e6, 1) for size in sizes]}; {aborted:.0f} aborted")
