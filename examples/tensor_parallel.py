"""A small Llama-style model with random weights, sharded over processes on one machine.

    python examples/tensor_parallel.py --ranks 2 --device cpu    # gloo
    python examples/tensor_parallel.py --ranks 2 --device cuda   # NCCL, a GPU for each rank

Each rank holds a share of the vocabulary, of the heads and of the MLP's width. The two halves of
the batch take turns: one computes while the other's all-reduce is in flight.
"""

import argparse
import os
import tempfile
from pathlib import Path

import opkiln
import torch
import torch.distributed as dist

VOCABULARY, WIDTH, MLP_WIDTH, LAYERS = 1024, 256, 768, 2
HEADS, KV_HEADS, HEAD_WIDTH = 8, 4, 64
BATCH, TOKENS = 4, 24
COMMUNICATION_SMS = 16


def random_weights():
    """The whole model, the same in every process. A real one would load only its shard."""
    generator = torch.Generator().manual_seed(0)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=generator, device="cpu") / columns**0.5

    def layer():
        return {
            "attention_norm": 1 + matrix(1, WIDTH)[0],
            "q": matrix(HEADS * HEAD_WIDTH, WIDTH),
            "k": matrix(KV_HEADS * HEAD_WIDTH, WIDTH),
            "v": matrix(KV_HEADS * HEAD_WIDTH, WIDTH),
            "o": matrix(WIDTH, HEADS * HEAD_WIDTH),
            "mlp_norm": 1 + matrix(1, WIDTH)[0],
            "gate": matrix(MLP_WIDTH, WIDTH),
            "up": matrix(MLP_WIDTH, WIDTH),
            "down": matrix(WIDTH, MLP_WIDTH),
        }

    return matrix(VOCABULARY, WIDTH), [layer() for _ in range(LAYERS)]


def random_prompts():
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (BATCH, TOKENS), generator=generator, device="cpu")


class Shard:
    """One rank's part of the model. With one rank it is the whole, and needs no process group."""

    def __init__(self, rank, ranks, device, dtype):
        def share(*matrices, axis=0):
            parts = [matrix.chunk(ranks, axis)[rank] for matrix in matrices]
            return torch.cat(parts).to(device, dtype)

        table, layers = random_weights()
        self.rank, self.ranks, self.device = rank, ranks, device
        self.table = share(table)
        self.cos_sin = opkiln.rope_table(TOKENS, HEAD_WIDTH, device=device)
        # The first product of a pair is split by its outputs and the second by its inputs, so that
        # only the second's result must be summed over the ranks.
        self.layers = [
            {
                "attention_norm": layer["attention_norm"].to(device),
                "qkv": share(layer["q"], layer["k"], layer["v"]),
                "o": share(layer["o"], axis=1),
                "mlp_norm": layer["mlp_norm"].to(device),
                "gate_up": share(layer["gate"], layer["up"]),
                "down": share(layer["down"], axis=1),
            }
            for layer in layers
        ]

    def next_token_logits(self, ids):
        """[batch, tokens] to [batch, vocabulary], on every rank."""
        logits = self.table.new_empty(len(ids), len(self.table))
        running = [self.forward(*half) for half in zip(ids.chunk(2), logits.chunk(2), strict=True)]
        with opkiln.options(sm_limit=self.compute_sms()):
            while running:
                running = [half for half in running if next(half, None)]
        if self.ranks == 1:
            return logits
        shares = [torch.empty_like(logits) for _ in range(self.ranks)]
        dist.all_gather(shares, logits)
        return torch.cat(shares, 1)

    def compute_sms(self):
        """A persistent kernel would otherwise hold every SM, and NCCL's would wait for it."""
        if self.device.type != "cuda":
            return 0
        return max(opkiln.Target(str(self.device)).sm_count - COMMUNICATION_SMS, 1)

    def sum_over_ranks(self, x):
        """Starts the sum, lets the other half of the batch run, then waits for it."""
        work = dist.all_reduce(x, async_op=True) if self.ranks > 1 else None
        yield True
        if work is not None:
            work.wait()

    def forward(self, ids, logits):
        # An id outside this rank's share gives zeros, so the sum is the one real row.
        x = opkiln.embedding(self.table, ids - self.rank * len(self.table))
        yield from self.sum_over_ranks(x)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            opkiln.add_rms_norm(x, residual, layer["attention_norm"], out=(x, residual))
            x = opkiln.linear(self.attend(opkiln.linear(x, layer["qkv"])), layer["o"])
            yield from self.sum_over_ranks(x)
            opkiln.add_rms_norm(x, residual, layer["mlp_norm"], out=(x, residual))
            x = opkiln.linear(opkiln.linear(x, layer["gate_up"], gated=True), layer["down"])
            yield from self.sum_over_ranks(x)
        last, _ = opkiln.add_rms_norm(x[:, -1], residual[:, -1])
        opkiln.linear(last, self.table, out=logits)

    def attend(self, qkv):
        batch, tokens, _ = qkv.shape
        counts = [count // self.ranks for count in (HEADS, KV_HEADS, KV_HEADS)]
        heads = qkv.view(batch, tokens, -1, HEAD_WIDTH)
        q_and_k = heads.flatten(0, 1)[:, : counts[0] + counts[1]]
        positions = torch.arange(tokens, device=self.device).repeat(batch)
        opkiln.rope(q_and_k, positions, self.cos_sin, out=q_and_k)
        return opkiln.attention(*heads.split(counts, 2), causal=True).flatten(2)


def run_rank(rank, arguments, store):
    if arguments.device == "cuda":
        device, dtype, backend = torch.device("cuda", rank), torch.bfloat16, "nccl"
        torch.cuda.set_device(device)
    else:
        device, dtype, backend = torch.device("cpu"), torch.float32, "gloo"
    dist.init_process_group(backend, store.as_uri(), rank=rank, world_size=arguments.ranks)
    try:
        shard = Shard(rank, arguments.ranks, device, dtype)
        logits = shard.next_token_logits(random_prompts().to(device)).cpu()
    finally:
        dist.destroy_process_group()
    if rank == 0:
        print("next tokens:", logits.argmax(1).tolist())
        if arguments.save:
            torch.save(logits, arguments.save)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    divisors = [count for count in range(1, KV_HEADS + 1) if KV_HEADS % count == 0]
    parser.add_argument("--ranks", type=int, choices=divisors, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save", type=Path, help="a file for the logits")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and torch.cuda.device_count() < arguments.ranks:
        parser.error(
            f"{arguments.ranks} ranks need as many GPUs, found {torch.cuda.device_count()}"
        )

    # The ranks meet through a file, and talk over the loopback interface.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_MAX_CTAS", str(COMMUNICATION_SMS))
    threads = max(len(os.sched_getaffinity(0)) // arguments.ranks, 1)
    os.environ.setdefault("OPKILN_NUM_THREADS", str(threads))
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (arguments, Path(folder, "store")), arguments.ranks)


if __name__ == "__main__":
    main()
