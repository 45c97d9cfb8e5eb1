"""Makes any kernel work under JAX's transformations. Nothing here knows a back end."""
