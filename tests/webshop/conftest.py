from support.shop import offline_shop  # noqa: F401
