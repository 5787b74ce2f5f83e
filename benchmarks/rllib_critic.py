"""Gives RLlib's SAC the critic of the other systems: one 64x64 MLP over observation and action.

Its own critic has an MLP for each of the two, and then a 256x256 one that joins them.
"""

import torch
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.models.base import ENCODER_OUT
from torch import nn


class JointEncoder(nn.Sequential):
    def forward(self, batch):
        return {ENCODER_OUT: super().forward(torch.cat([batch["obs"], batch["actions"]], -1))}


class PlainCriticCatalog(SACCatalog):
    def build_qf_encoder(self, framework):
        inputs = self.observation_space.shape[0] + self.action_space.shape[0]
        return JointEncoder(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
