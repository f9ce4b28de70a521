CREATE TABLE public.customers (
    id serial PRIMARY KEY,
    email character varying(200) NOT NULL CHECK (email <> ''::text),
    active boolean NOT NULL DEFAULT 'true',
    token uuid NOT NULL DEFAULT gen_random_uuid(),
    joined timestamp(3) with time zone DEFAULT now() CHECK (joined > '2020-01-01T00:00+02'),
    profile jsonb DEFAULT '{}'::jsonb,
    tags varchar(20)[] DEFAULT '{}'
);
CREATE UNIQUE INDEX ON public.customers USING btree (lower(email));
CREATE INDEX ON customers ((profile ->> 'city')) WHERE active;

CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY (START WITH 100) PRIMARY KEY,
    customer integer NOT NULL,
    total text,
    state text DEFAULT 'open' CHECK (state = ANY (ARRAY['open'::text, 'paid'::text]))
);
CREATE TABLE events (at timestamptz, seen boolean);
CREATE VIEW open_orders AS
    SELECT email, o.id, total FROM public.orders o JOIN customers c ON c.id = customer WHERE active = 'yes';
CREATE TRIGGER ordered AFTER INSERT ON public.orders BEGIN INSERT INTO events VALUES (now(), 'no')\; END;

INSERT INTO customers (email) VALUES ('ada@example.com');
INSERT INTO orders (customer, total) VALUES (1, '9.999');

ALTER TABLE orders
    ALTER total TYPE numeric(10, 2) USING total::numeric,
    ALTER total SET DEFAULT 1.999,
    ADD CHECK (total >= 0),
    ADD FOREIGN KEY (customer) REFERENCES public.customers;
