"""A safe pattern: the actor holds a lock for each step, and the learner compiles under that lock."""

import threading

import torch

policy = torch.compile(lambda x: x.tanh(), backend="eager")
learn = torch.compile(lambda x: x.square().sum(), backend="eager")
turn, acting, stop, x = threading.Lock(), threading.Event(), threading.Event(), torch.ones(4)
policy(x)


def act():
    while not stop.wait(0.005):
        with turn:
            policy(x)
        acting.set()


actor = threading.Thread(target=act)
actor.start()
acting.wait(60)
with turn:
    learn(x)
stop.set()
actor.join(60)
