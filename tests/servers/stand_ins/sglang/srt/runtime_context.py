from types import SimpleNamespace

SETTINGS = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))


def get_context():
    return SimpleNamespace(is_config_namespace_published=lambda name: True)


def get_exec():
    return SETTINGS
