package faults

// A client of one node, which connects again whenever it has to.

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// How long a client waits for an answer.
const patience = 15 * time.Second

type fate int

const (
	committed fate = iota
	refused
	unknown
)

// access is the database that a client connects to, and what it then sets.
type access struct{ database, setting string }

var app = access{database: "app"}

type client struct {
	number int
	node   *node
	random *rand.Rand
	access
	conn *pgx.Conn
	// In place of `conn`, for another protocol.
	other io.Closer
}

// fateOf is what the client may conclude from the answer to a statement that commits.
func fateOf(err error) fate {
	var told *pgconn.PgError
	switch {
	case err == nil:
		return committed
	case errors.As(err, &told) && told.Code != "08007":
		return refused
	default:
		return unknown
	}
}

// attempt runs `work` if it can connect. A failure ends the connection.
func (c *client) attempt(work func(context.Context, *pgx.Conn) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var err error
	if c.conn == nil {
		c.conn, err = pgx.Connect(ctx, "postgres://tester@"+c.node.host+":5433/"+c.database+"?sslmode=disable&connect_timeout=2")
		if err != nil {
			time.Sleep(50 * time.Millisecond)
			return err
		}
		if c.setting != "" {
			_, err = c.conn.Exec(ctx, "SET "+c.setting)
		}
	}
	if err == nil {
		err = work(ctx, c.conn)
	}
	if err != nil {
		c.disconnect()
	}
	return err
}

func (c *client) execute(script string) error {
	return c.attempt(func(ctx context.Context, conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, script)
		return err
	})
}

func (c *client) disconnect() {
	if c.conn != nil {
		_ = c.conn.PgConn().Conn().Close()
		c.conn = nil
	}
	if c.other != nil {
		_ = c.other.Close()
		c.other = nil
	}
}

// crowd has clients on every node repeat `step` until the returned function is called.
func (c *cluster) crowd(perNode int, to access, random *rand.Rand, step func(*client)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	for number := range perNode * len(c.nodes) {
		one := &client{number: number, node: c.nodes[number%len(c.nodes)], access: to}
		one.random = rand.New(rand.NewPCG(random.Uint64(), 0))
		running.Go(func() {
			defer one.disconnect()
			for ctx.Err() == nil {
				step(one)
				time.Sleep(time.Duration(one.random.IntN(20)) * time.Millisecond)
			}
		})
	}
	stop = func() {
		cancel()
		running.Wait()
	}
	c.t.Cleanup(stop)
	return stop
}

func (c *cluster) use(n *node, to access, work func(context.Context, *pgx.Conn) error) {
	c.t.Helper()
	one := client{node: n, access: to}
	defer one.disconnect()
	c.must(one.attempt(work))
}

func (c *cluster) execute(to access, script string) {
	c.t.Helper()
	one := client{node: c.nodes[0], access: to}
	defer one.disconnect()
	c.must(one.execute(script))
}
