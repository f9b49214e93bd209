"""The server, as its own process on 127.0.0.1: its cost on top of `LLM`, its memory, and a model of full size."""

import contextlib
import http.client
import itertools
import json
import os
import re
import select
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
from workloads import TINY_SDAR, random_prompt, write_random_checkpoint

import dlmfast
from dlmfast import bundled
from dlmfast.bench.comparison import Comparison
from dlmfast.models.synthetic import SDAR_8B, RandomWeights, llada_config
from dlmfast.utils import limits

pytest.importorskip("fastapi")

TINY = Path(__file__).parents[1] / "tests" / "data" / "checkpoints" / "llada-tiny"
CLIENTS = 16


class Clients:
    """Each client keeps one connection, and sends its next request when it has read the last answer."""

    def __init__(self, port, pool, pid):
        self.port, self.pool, self.pid, self.own = port, pool, pid, threading.local()
        self.first_text, self.usage = [], []

    def ask_all(self, bodies):
        return list(self.pool.map(self.ask, bodies))

    def ask(self, body):
        """A body with "drop" is abandoned at its first text."""
        if not hasattr(self.own, "connection"):
            self.own.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        fields = {name: value for name, value in body.items() if name != "drop"}
        started, text = time.perf_counter(), ""
        self.own.connection.request("POST", "/v1/chat/completions", json.dumps(fields).encode())
        response = self.own.connection.getresponse()
        assert response.status == 200, response.read()
        if not body.get("stream"):
            return json.load(response)["choices"][0]["message"]["content"]
        for line in response:
            chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
            piece = "".join(choice["delta"]["content"] for choice in chunk["choices"])
            if chunk.get("usage"):
                self.usage.append(chunk["usage"])
            if piece and not text:
                self.first_text.append(time.perf_counter() - started)
                if body.get("drop"):
                    self.own.connection.close()
                    break
            text += piece
        return text

    @contextlib.contextmanager
    def beside(self, data, count):
        """Meanwhile `count` other clients send this body, again as soon as it is answered. Then they leave."""
        connections = [http.client.HTTPConnection("127.0.0.1", self.port, timeout=600) for _ in range(count)]
        over = threading.Event()

        def repeat(number, connection):
            with contextlib.closing(connection):
                for turn in itertools.count(number, count):
                    connection.request("POST", "/v1/chat/completions", data(turn))
                    while not over.is_set() and not select.select([connection.sock], [], [], 0.05)[0]:
                        pass
                    if over.is_set():
                        return
                    connection.getresponse().read()

        with ThreadPoolExecutor(count) as others:
            running = [others.submit(repeat, *each) for each in enumerate(connections)]
            try:
                yield
            finally:
                over.set()
        for each in running:
            each.result()

    def wait_until(self, busy):
        while bool(self.metric("dlmfast_num_requests_running")) != busy:
            time.sleep(0.05)

    def metric(self, name):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET", "/metrics")
            found = re.search(rf"^{re.escape(name)} (.*)", connection.getresponse().read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0.0

    def peak_bytes(self):
        """The server's largest resident memory so far, on Linux."""
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1])


@contextlib.contextmanager
def serving(model, device, *flags, threads=1, installed=None):
    """`installed` is a `dlmfast` command to run instead of this Python's package."""
    program = [installed] if installed else [sys.executable, "-m", "dlmfast"]
    command = [*program, "serve", "--port", "0", "--model", model, "--device", str(device), *flags]
    # PYTHONPATH could put a checkout before the installed copy.
    unset = {"DLMFAST_API_KEY", "PYTHONPATH"} if installed else {"DLMFAST_API_KEY"}
    env = {name: value for name, value in os.environ.items() if name not in unset} | {"OMP_NUM_THREADS": str(threads)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            port = announced_port(process.stderr)
            # The server would drop the log's lines if nothing read them, and so be spared their cost.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            with ThreadPoolExecutor(CLIENTS) as pool:
                yield Clients(port, pool, process.pid)
        finally:
            process.terminate()


def announced_port(lines):
    for line in lines:
        print(line, end="")
        assert "dlmfast is using" not in line, "the server fell back to the reference"
        if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
            return int(found[1])
    raise RuntimeError("the server ended before it listened")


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
        comparison = Comparison("server", {"case": case, "requests": len(bodies)}, variants, device, rounds=4)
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


def worst_requests():
    """By name: a function from a count to a body, how many clients send it, and whether the engine decodes it long."""

    def body(**fields):
        data = json.dumps({"messages": user("Hello"), **fields}, separators=(",", ":")).encode()
        return lambda turn: data

    def regex(turn):  # each is new, so that no refusal is remembered
        return body(regex=f"(a|b)*a(a|b){{30}}{turn}")(turn)

    values = [[]] * (limits.MAX_BODY_BRACKETS - 10) + [0] * (limits.MAX_BODY_COMMAS - limits.MAX_BODY_BRACKETS)
    string = {"json_schema": {"type": "string", "maxLength": 4000}, "max_tokens": 400, "block_length": 400}
    longest = {"max_tokens": limits.MAX_SERVED_LENGTH - 64, "block_length": limits.MAX_SERVED_BLOCK_LENGTH}
    slowly = {"policy": "topk", "ignore_eos": True}
    return {
        "four oversized regexes": (regex, 4, False),
        "the fullest body": (body(metadata=values, max_tokens=1), 1, False),
        "a costly constraint, n=7": (body(**string, **slowly, n=7), 1, True),
        "a costly constraint, n=8": (body(**string, **slowly, n=8), 1, True),
        "the longest answer": (body(**longest, **slowly), 1, True),
        "128 of the longest answers": (body(**longest, **slowly, n=limits.MAX_SERVED_ANSWERS), 1, True),
    }


def test_a_small_request_beside_the_worst(keep, tmp_path, device, tiny):
    """The small one has 64 tokens in 16 steps, and a cached regex. A time that reaches `patience` is cut off there."""
    small = {
        "messages": user("Why?"),
        "max_tokens": 64,
        "block_length": 32,
        "policy": "topk:k=4",
        "regex": "[a-z ]{64,}",
    }
    patience, length = 0.2 if tiny else 2.5, str(limits.MAX_SERVED_LENGTH)

    def mean_seconds(clients):
        times, deadline = [], time.perf_counter() + patience
        while (started := time.perf_counter()) < deadline:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", clients.port, timeout=patience)) as own:
                own.request("POST", "/v1/chat/completions", json.dumps(small))
                with contextlib.suppress(TimeoutError):
                    assert own.getresponse().status == 200
            times.append(time.perf_counter() - started)
        return statistics.mean(times)

    with serving(random_checkpoint(tmp_path), device, "--max-model-len", length) as clients:
        clients.ask(small)
        alone = mean_seconds(clients)
        for case, (data, count, decodes) in itertools.islice(worst_requests().items(), 2 if tiny else None):
            with clients.beside(data, count):
                clients.wait_until(busy=decodes)
                seconds = {"alone": alone, "beside": mean_seconds(clients)}
            clients.wait_until(busy=False)
            keep({"group": "server fairness", "case": case, "device": device.type, "seconds": seconds})
            bound = "at least " * (seconds["beside"] >= patience)
            print(
                f"\nbeside {case}: {bound}{seconds['beside'] / alone:.1f} times its {alone * 1e3:.0f} ms alone", end=""
            )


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


def words(count, seed):
    """So many tokens, for the tokenizer of `write_random_checkpoint`."""
    return " ".join(map(str, random_prompt(count, seed)))


def ask_together(clients, conversations, answer):
    options = {"max_tokens": answer, "policy": "topk:k=2", "eos_id": []}
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    clients.first_text, clients.usage, started = [], [], time.perf_counter()
    # On new connections, since the server closes one that idles while the slowest answer finishes.
    clients.own = threading.local()
    clients.ask_all([{"messages": messages, **options} for messages in conversations])
    seconds = time.perf_counter() - started
    assert [usage["completion_tokens"] for usage in clients.usage] == [answer] * len(conversations)
    return {
        "median seconds to first text": statistics.median(clients.first_text),
        "tokens a second": answer * len(conversations) / seconds,
        "prompt tokens": sum(usage["prompt_tokens"] for usage in clients.usage),
        "cached prompt tokens": sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in clients.usage),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the peak memory comes from /proc")
def test_full_size(keep, request, device, tiny, tmp_path):
    """Four clients with one system prompt ask at once, and then again, when the server knows that prompt."""
    if not (tiny or request.config.getoption("--full-size")):
        pytest.skip("needs --full-size, 17 GB of disk and 12 GB of memory")
    count, system, question, answer = (4, 32, 8, 8) if tiny else (4, 512, 32, 64)
    installed, threads = request.config.getoption("--command"), torch.get_num_threads()
    facts = {"group": "served", "device": device.type, "threads": threads, "model": "SDAR-8B", "weights": "int8"}
    facts |= {"clients": count, "system": system, "question": question, "answer": answer, "tokens_a_step": 2}
    facts["copy"] = "installed" if installed else "checkout"
    shared = [{"role": "system", "content": words(system, seed=0)}]
    conversations = [shared + user(words(question, seed)) for seed in range(1, 2 * count + 1)]
    try:
        write_random_checkpoint(tmp_path, TINY_SDAR if tiny else SDAR_8B)
        started = time.perf_counter()
        with serving(str(tmp_path), device, "--quantize", "int8", threads=threads, installed=installed) as clients:
            ready = time.perf_counter() - started
            for case, asked in (("new prompt", conversations[:count]), ("known prompt", conversations[count:])):
                keep({"case": case, **facts, "values": ask_together(clients, asked, answer)})
            keep(
                {"case": "process", **facts, "values": {"seconds to start": ready, "peak bytes": clients.peak_bytes()}}
            )
    finally:
        shutil.rmtree(tmp_path)
