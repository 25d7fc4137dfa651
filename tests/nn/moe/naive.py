"""The layer written a token at a time, straight from the definitions. It shares no code with polymoe."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from types import SimpleNamespace

import torch
import torch.nn.functional as F

ACTIVATIONS = {"swiglu": F.silu, "geglu": F.gelu, "gelu": F.gelu, "relu2": lambda v: v.relu() ** 2}


def mean(values):
    values = list(values)
    return sum(values) / len(values) if values else 0.0


def runs_of(items, count):
    size = len(items) // count
    return [items[start : start + size] for start in range(0, len(items), size)]


class Naive:
    """`weights` is the layer's state dict, and `o` holds the arguments it was built with."""

    def __init__(self, weights, **o):
        self.w, self.o = weights, o
        self.experts, self.k = o["num_experts"], o["top_k"]

    def pool(self, task, kind):
        by_task, by_type = self.o.get("experts_by_task"), self.o.get("experts_by_type")
        name = "/".join([f"task{task}"] * bool(by_task) + [f"type{kind}"] * bool(by_type))
        ids = [e for e in range(self.experts) if (not by_task or e in by_task[task])]
        return name, [e for e in ids if not by_type or e in by_type[kind]]

    def route(self, x, pool):
        logit = {e: self.w["router.weight"][e] @ x for e in pool}
        rivals = runs_of(pool, self.k if self.o.get("one_per_group") else 1)
        if self.o.get("scores") == "sigmoid":
            score = {e: 1 / (1 + (-logit[e]).exp()) for e in pool}
        else:
            score = {e: logit[e].exp() / sum(logit[r].exp() for r in group) for group in rivals for e in group}
        bias = self.w.get("router.correction_bias", torch.zeros(self.experts))
        merit = {e: score[e].item() + bias[e].item() for e in pool}
        if self.o.get("one_per_group"):
            chosen = [max(group, key=merit.get) for group in rivals]
        else:
            groups = runs_of(pool, self.o.get("groups", 1))
            groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-2:]))
            candidates = [e for group in groups[: self.o.get("top_groups", 1)] for e in group]
            chosen = sorted(candidates, key=merit.get, reverse=True)[: self.k]
        divisor = sum(score[e] for e in chosen) if self.o.get("normalize", self.k > 1) else 1
        total = sum(score.values())
        return SimpleNamespace(
            chosen=chosen,
            weight={e: self.o.get("scale", 1) * score[e] / divisor for e in chosen},
            p={e: score[e] / total for e in pool},
            top=max(s.item() for s in score.values()),
            z=sum(v.exp() for v in logit.values()).log() ** 2,
        )

    def even_load(self, tokens, expert):
        return sum(Fraction(self.k, len(t.p)) for t in tokens if expert in t.p)

    def fill_slots(self, tokens, factor):
        queue = sorted(tokens, key=lambda t: -t.top) if self.o.get("batch_priority") else tokens
        used = Counter()
        for choice in range(self.k):
            for token in queue:
                expert = token.chosen[choice]
                used[expert] += 1
                fits = factor is None or used[expert] <= math.ceil(
                    Fraction(str(factor)) * self.even_load(tokens, expert)
                )
                token.kept.append(fits)

    def mlp(self, x, first, first_bias, down, down_bias):
        name, width = self.o.get("activation", "swiglu"), down.shape[1]
        pre = first @ x + first_bias
        hidden = ACTIVATIONS[name](pre[:width]) * pre[width:] if name.endswith("glu") else ACTIVATIONS[name](pre)
        return down @ hidden + down_bias

    def expert(self, x, e):
        first = "experts.gate_up_proj" if "experts.gate_up_proj" in self.w else "experts.up_proj"
        names = (first, f"{first}_bias", "experts.down_proj", "experts.down_proj_bias")
        return self.mlp(x, *(self.w[name][e] if name in self.w else 0 for name in names))

    def shared(self, x):
        def joined(kind, *parts):
            found = [self.w[name] for part in parts if (name := f"shared_expert.{part}_proj.{kind}") in self.w]
            return torch.cat(found) if found else 0

        if not self.o.get("shared_expert_size"):
            return 0
        y = self.mlp(x, *(joined(kind, *parts) for parts in (("gate", "up"), ("down",)) for kind in ("weight", "bias")))
        return y * (self.w["shared_expert_gate.weight"] @ x).sigmoid() if self.o.get("gate_shared_expert") else y

    def __call__(self, xs, real, tasks, kinds, examples, training=True):
        """Returns the output and the real tokens' records."""
        tokens, ys = [], [torch.zeros_like(x) for x in xs]
        for n, x in enumerate(xs):
            if real[n]:
                name, pool = self.pool(tasks[n], kinds[n])
                tokens.append(
                    SimpleNamespace(n=n, pool=name, example=examples[n], kept=[], **vars(self.route(x, pool)))
                )
        self.fill_slots(tokens, self.o.get("capacity_factor" if training else "eval_capacity_factor"))
        for t in tokens:
            routed = [t.weight[e] * self.expert(xs[t.n], e) for e, kept in zip(t.chosen, t.kept, strict=True) if kept]
            ys[t.n] = ys[t.n] + sum(routed) + self.shared(xs[t.n])
        return torch.stack(ys), tokens

    def balance(self, tokens, basis):
        """The usual E * sum_e f_e * mean(p_e) for each set of tokens, with f from `basis`, weighted by their number."""

        def key(t):
            return t.pool, t.example if self.o.get("balance_scope") == "example" else None

        sets, loss = defaultdict(list), 0.0
        for token in tokens:
            sets[key(token)].append(token)
        for name, own in sets.items():
            choices, pool = [e for t in basis if key(t) == name for e in t.chosen], list(own[0].p)
            f = {e: choices.count(e) / len(choices) if choices else 1 / len(pool) for e in pool}
            loss += len(own) / len(tokens) * len(pool) * sum(f[e] * mean(t.p[e] for t in own) for e in pool)
        return loss

    def orthogonality(self):
        counts = [len(self.o.get(name) or [0]) for name in ("experts_by_task", "experts_by_type")]
        pools = [self.pool(task, kind)[1] for task in range(counts[0]) for kind in range(counts[1])]
        groups = self.o.get("groups", self.k) if self.o.get("orthogonality_per_group") else 1
        pairs = {(i, j) for pool in pools for group in runs_of(pool, groups) for i in group for j in group}
        rows = [row / row.norm() for row in self.w["router.weight"]]
        return mean((rows[i] @ rows[j] - float(i == j)) ** 2 for i, j in sorted(pairs))

    def loss(self, tokens, previous_tokens):
        basis = previous_tokens if self.o.get("balance_scope", "step") == "step" else tokens
        loss = self.o.get("balance_coefficient", 0.01) * self.balance(tokens, basis)
        loss += self.o.get("z_coefficient", 0) * mean(t.z for t in tokens)
        if tokens and "orthogonality_coefficient" in self.o:
            loss += self.o["orthogonality_coefficient"] * self.orthogonality()
        return loss

    def bias_step(self, tokens):
        gaps = [self.even_load(tokens, e) - sum(e in t.chosen for t in tokens) for e in range(self.experts)]
        return self.o.get("correction_rate", 0.001) * torch.tensor([(gap > 0) - (gap < 0) for gap in gaps])

    @torch.no_grad()
    def statistics(self, tokens):
        if not tokens:
            return {"tokens": 0}
        load = Counter(e for t in tokens for e in t.chosen)
        result = {
            "tokens": len(tokens),
            "balance_loss": self.balance(tokens, tokens),
            "z_loss": mean(t.z for t in tokens),
            "entropy": mean(-sum(p * p.log() for p in t.p.values()) for t in tokens),
            "experts_per_token": mean(sum(t.kept) for t in tokens),
            "dropped": mean(not any(t.kept) for t in tokens),
            "imbalance": max(count / self.even_load(tokens, e) for e, count in load.items()),
            **{f"kept_{k + 1}": mean(t.kept[k] for t in tokens) for k in range(self.k)},
        }
        return {name: float(value) for name, value in result.items()}
