//! Reliable delivery for order-processing services.
