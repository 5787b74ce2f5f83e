"""All that one step of default PPO passes through. It imports no part."""
