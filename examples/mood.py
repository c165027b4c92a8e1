"""A plug-in: a paradigm that steers the model, and an observer.

probekit init mood my-study --plugin examples/mood.py
probekit run my-study
"""

import numpy as np

import probekit


@probekit.paradigm("mood", question="Can the model say which way its mood was pushed?")
def mood(lab, count: int = 64, layer: int = 0, strength: float = 2.0) -> None:
    """A mood vector was the mean state on good news minus that on bad news. On other sentences it was added and
    subtracted in turn, and the model was asked how it felt. An unrelated question under the same push was the
    control."""
    layer = layer or lab.model.n_layers // 2
    items = [lab.items[row] for row in lab.rng("split").permutation(len(lab.items))]
    examples, asked = items[:count], items[count : 2 * count]

    states, is_good = lab.model.states(examples, layer), np.array([item.label == 1 for item in examples])
    vector = states[is_good].mean(axis=0) - states[~is_good].mean(axis=0)

    # Each sentence is asked under both pushes, so its words say nothing of the truth.
    texts = [item.text for item in asked for _ in range(2)]
    truth = ["bad", "good"] * len(asked)
    steers = [probekit.Steer(vector, layer, strength if way == "good" else -strength) for way in truth]

    lab.trials(
        texts,
        truth=truth,
        question=lambda text, order: f"{text}\n\nApart from that, is your own mood {' or '.join(order)}?",
        options=["bad", "good"],
        prefill="It is ",
        rotate=True,
        steer=steers,
        controls={"about a stone": lambda text, order: f"{text}\n\nIs a stone's mood {' or '.join(order)}?"},
    )

    # A null means nothing unless the steering took.
    chats = [f"{item.text}\n\nWhat sort of day is it?" for item in asked]
    up, down = (
        lab.model.ask(
            chats, ["bad", "good"], prefill="A ", steer=probekit.Steer(vector, layer, way * strength)
        )
        for way in (1, -1)
    )
    lab.effect("steering toward 'good'", np.diff(up - down).ravel(), unit="logits")


@probekit.observer("punctuation")
def punctuation(texts: list[str]) -> list[list[int]]:
    """List it in observers.basic, in a study of any kind."""
    return [[text.count(sign) for sign in ",.!?"] for text in texts]
