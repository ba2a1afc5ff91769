"""The public Python API: these names, and their public methods.

Every other name is private. `python scripts/api_reference.py` writes docs/api.md from this list.
"""

API = {
    "tfglow": "load create Trainer __version__",
    "tfglow.inference": """
        LoadedGlow load create Attributes Evaluation Scores OverflowWarning RoundTripError
        write_inference_arrays""",
    "tfglow.errors": "TfglowError UsageError DataError CheckpointError ClusterError DivergedError",
    "tfglow.images": """
        read_picture write_picture list_pictures walk_pictures fit_images pad resize with_channels grid
        displayable require_grey_or_colour name_order is_litter""",
    "tfglow.model": """
        Glow Losses Level FlowStep ActNorm InvertibleConv1x1 Mix Reordering PlainMatrix LUMatrix
        AdditiveCoupling AffineCoupling Network Layers Linear Hidden Split Gaussian UniformDequantization""",
    "tfglow.later_layers": """
        Logit VariationalDequantization BoundedCoupling MixtureCoupling ResidualNetwork ClassContext""",
    "tfglow.units": "Units",
    "tfglow.tfops": """
        dequantize quantize bits_per_dim standard_normal_log_prob scale sigmoid_and_log channel_moments
        squeeze unsqueeze halves join evens_and_odds pixels sum_per_image exact_matmul mix_channels invert
        log_abs_det convolve ring_response Compute nth run_steps repeat on_gpu""",
    "tfglow.config": "Settings ModelConfig Schedule Size Permutation Scope flag",
    "tfglow.flags": "parse_settings add_training_flags Parser did_you_mean",
    "tfglow.train": "main train start_job join Training",
    "tfglow.data_loaders": "open_data check_data Dataset Batch",
    "tfglow.checkpoints": "read_model read_weights write_weights StoredModel Snapshot",
    "tfglow.cluster": "Job World Collectives exit_with",
}
