-- Replicas that start together take turns.
SELECT pg_advisory_xact_lock(1);

CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY,
    placed JSONB NOT NULL,
    status TEXT NOT NULL DEFAULT 'placed' CHECK (status IN ('placed', 'charging', 'paid', 'declined', 'cancelled'))
);

CREATE TABLE IF NOT EXISTS stock (sku TEXT PRIMARY KEY, reserved BIGINT NOT NULL);

CREATE TABLE IF NOT EXISTS rates (currency TEXT PRIMARY KEY, euros DOUBLE PRECISION NOT NULL);
INSERT INTO rates VALUES ('EUR', 1) ON CONFLICT DO NOTHING;

-- The books of the stand-in for a payment provider.
CREATE TABLE IF NOT EXISTS provider_charges (
    idempotency_key TEXT PRIMARY KEY,
    order_id TEXT NOT NULL,
    euro_cents BIGINT NOT NULL,
    requests BIGINT NOT NULL DEFAULT 1
);
CREATE INDEX IF NOT EXISTS provider_charges_order ON provider_charges (order_id);
