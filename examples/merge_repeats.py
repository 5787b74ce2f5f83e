"""A semi-MDP: each run of one repeated action becomes a single step that lasts several ticks."""

from itertools import groupby

import everyturn as et

GAMMA = 0.99


def merge_repeats(chunks, gamma=GAMMA):
    merged = []
    for chunk in chunks:
        runs = [list(run) for _, run in groupby(range(len(chunk)), key=chunk.get_actions)]
        starts = [run[0] for run in runs]
        outputs = {
            key: chunk.get_extra_model_outputs(key, starts) for key in chunk.extra_model_outputs
        }
        episode = et.SingleAgentEpisode(
            chunk.id_,
            observations=chunk.get_observations([*starts, -1]),
            infos=chunk.get_infos([*starts, -1]),  # they hold the action masks
            actions=chunk.get_actions(starts),
            rewards=[sum(gamma**k * r for k, r in enumerate(chunk.rewards[run])) for run in runs],
            terminated=chunk.is_terminated,
            truncated=chunk.is_truncated,
            extra_model_outputs=outputs | {"durations": [len(run) for run in runs]},
            t_started=chunk.t_started,
            len_lookback_buffer=0,
        )
        merged.append(episode)
    return merged


def main(steps=30_000):
    algorithm = et.PPO(gamma=GAMMA, discount_by="env_step")
    trainer = et.Trainer("CartPole-v1", algorithm, learner=[et.OnEpisodes(merge_repeats)])
    trainer.train(steps)
    print(f"return {trainer.evaluate(10)['return']:.0f}")


if __name__ == "__main__":
    main()
