"""Loops written for one workload each, with no generality, checks or metrics: the speed to reach.

They use every cheap trick (acting in NumPy, fused Adam, stacked critics), and skip what a trainer
owes its users, such as bootstrapping at time limits. Each yields the steps of one stretch of work.
"""

import itertools

import gymnasium
import numpy as np
import torch
from torch.nn import functional


def layers(inputs, outputs, *copies):
    sizes = itertools.pairwise([inputs, 64, 64, outputs])
    shapes = [(*copies, *shape) for a, b in sizes for shape in ((a, b), (1, b))]
    return [(0.1 * torch.randn(shape)).requires_grad_() for shape in shapes]


def forward(net, x, activation):
    affine = torch.addmm if net[0].ndim == 2 else torch.baddbmm
    x = activation(affine(net[3], activation(affine(net[1], x, net[0])), net[2]))
    return affine(net[5], x, net[4])


def actor_in_numpy(net, activation):
    a, b, c, d, e, f = (each.detach().numpy() for each in net)
    return lambda x: activation(activation(x @ a + b) @ c + d) @ e + f


def relu(x):
    return np.maximum(x, 0)


class Adam(torch.optim.Adam):
    def __init__(self, weights, max_norm=None):
        super().__init__(weights, 3e-4, fused=True)
        self.weights, self.max_norm = weights, max_norm

    def minimise(self, loss):
        for weight, slope in zip(
            self.weights, torch.autograd.grad(loss, self.weights), strict=True
        ):
            weight.grad = slope
        if self.max_norm:
            torch.nn.utils.clip_grad_norm_(self.weights, self.max_norm, foreach=True)
        self.step()


def ppo(count=16, length=128):
    envs, rng = [gymnasium.make("CartPole-v1") for _ in range(count)], np.random.default_rng(0)
    actor, critic = layers(4, 2), layers(4, 1)
    adam, logits_of = Adam(actor + critic, 0.5), actor_in_numpy(actor, np.tanh)
    seen, moves = np.zeros((length + 1, count, 4), np.float32), np.zeros((length, count), np.int64)
    paid, goes_on = np.zeros((2, length, count), np.float32)
    gains = np.zeros((length + 1, count), np.float32)
    seen[length] = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    x, picks = torch.from_numpy(seen).flatten(0, 1), torch.from_numpy(moves).view(-1, 1)

    def logp(obs, chosen):
        return forward(actor, obs, torch.tanh_).log_softmax(1).gather(1, chosen).squeeze(1)

    while True:
        seen[0] = seen[length]
        for t, noise in enumerate(rng.gumbel(size=(length, count, 2))):
            moves[t] = (logits_of(seen[t]) + noise).argmax(1)
            for i, move in enumerate(moves[t].tolist()):
                obs, paid[t, i], fell, timed_out, _ = envs[i].step(move)
                goes_on[t, i] = alive = not (fell or timed_out)
                seen[t + 1, i] = obs if alive else envs[i].reset()[0]
        with torch.no_grad():
            values = forward(critic, x, torch.tanh_).view(-1, count).numpy()
            old = logp(x[:-count], picks)
        errors = paid + 0.99 * goes_on * values[1:] - values[:-1]
        for t in range(length - 1, -1, -1):
            gains[t] = errors[t] + 0.99 * 0.95 * goes_on[t] * gains[t + 1]
        advantages, returns = (torch.from_numpy(each.ravel()) for each in (gains, gains + values))
        for rows in (part for _ in range(4) for part in torch.randperm(count * length).split(512)):
            obs, gain = x[rows], advantages[rows]
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            ratio = (logp(obs, picks[rows]) - old[rows]).exp()
            value_loss = functional.mse_loss(
                forward(critic, obs, torch.tanh_).squeeze(1), returns[rows]
            )
            adam.minimise(
                0.5 * value_loss - torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain).mean()
            )
        yield count * length


def replayed(env, act, batch_size, every):
    """Steps `env`, and every so often yields obs, new_obs, action, reward and discount."""
    rng, (obs, _) = np.random.default_rng(0), env.reset(seed=0)
    widths = [len(obs), len(obs), 1, 1, 1]
    store = np.zeros((1_000_000, sum(widths)), np.float32)
    for step in itertools.count():
        action = act(obs, rng)
        new_obs, reward, ended, timed_out, _ = env.step(action)
        store[step] = *obs, *new_obs, np.ravel(action)[0], reward, 0.0 if ended else 0.99
        obs = env.reset()[0] if ended or timed_out else new_obs
        if step % every == every - 1:
            yield torch.from_numpy(store[rng.integers(step + 1, size=batch_size)]).split(widths, 1)


def dqn():
    online, target = layers(4, 2), layers(4, 2)
    adam, values_of = Adam(online, 10), actor_in_numpy(online, relu)

    def act(obs, rng):
        return int(values_of(obs).argmax() if rng.random() > 0.05 else rng.integers(2))

    batches = replayed(gymnasium.make("CartPole-v1"), act, 64, 4)
    for update, (obs, new_obs, action, reward, discount) in enumerate(batches):
        with torch.no_grad():
            if update % 100 == 0:
                torch._foreach_copy_(target, online)
            goal = reward + discount * forward(target, new_obs, torch.relu_).amax(1, keepdim=True)
        adam.minimise(
            functional.smooth_l1_loss(
                forward(online, obs, torch.relu_).gather(1, action.long()), goal
            )
        )
        yield 4


def sac():
    actor, critics, log_alpha = layers(3, 2), layers(4, 1, 2), torch.zeros((), requires_grad=True)
    targets, outputs_of = [each.detach().clone() for each in critics], actor_in_numpy(actor, relu)
    actor_adam, critic_adam = Adam([*actor, log_alpha]), Adam(critics)

    def act(obs, rng):
        ((mean, log_std),) = outputs_of(obs)
        return np.float32([np.tanh(mean + np.exp(np.clip(log_std, -20, 2)) * rng.normal())])

    def q(net, obs, action):
        return forward(net, torch.cat([obs, action], 1).expand(2, -1, -1), torch.relu_)

    def draw(obs):
        mean, log_std = forward(actor, obs, torch.relu_).chunk(2, 1)
        noise, log_std = torch.randn_like(mean), log_std.clamp(-20, 2)
        action = torch.addcmul(mean, noise, log_std.exp()).tanh()
        return action, -0.919 - 0.5 * noise.square() - log_std - (1.000001 - action.square()).log()

    for obs, new_obs, action, reward, discount in replayed(
        gymnasium.make("Pendulum-v1"), act, 256, 1
    ):
        with torch.no_grad():
            (new_action, logp), alpha = draw(new_obs), log_alpha.exp()
            goal = reward + discount * (q(targets, new_obs, new_action).amin(0) - alpha * logp)
        critic_adam.minimise((q(critics, obs, action) - goal).square().mean())
        action, logp = draw(obs)
        actor_loss = (alpha * logp - q(critics, obs, action).amin(0)).mean()
        actor_adam.minimise(actor_loss + log_alpha * (1 - logp.detach().mean()))
        with torch.no_grad():
            torch._foreach_lerp_(targets, critics, 0.005)
        yield 1
