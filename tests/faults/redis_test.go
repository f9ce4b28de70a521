package faults

// Keys written by Redis's protocol: alone and in MULTI, beside larger ones that expire.

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gomodule/redigo/redis"
	"github.com/jackc/pgx/v5"
)

type cache struct {
	t *testing.T
	ledger
}

func (k *cache) fateOf(err error) fate {
	var told redis.Error
	switch {
	case err == nil:
		return committed
	case !errors.As(err, &told) || strings.HasPrefix(string(told), "UNKNOWN"):
		return unknown
	case !strings.HasPrefix(string(told), "ABORTED"):
		k.t.Errorf("Redis's protocol blamed a sound request: %v", err)
	}
	return refused
}

func (k *cache) step(c *client) {
	if c.other == nil {
		conn, err := redis.Dial("tcp", c.node.host+":6380", redis.DialConnectTimeout(patience), redis.DialReadTimeout(patience))
		if err != nil {
			return
		}
		c.other = conn
	}
	if k.write(c, c.other.(redis.Conn)) != nil {
		c.disconnect()
	}
}

func (k *cache) write(c *client, conn redis.Conn) (err error) {
	number := k.next()
	key := fmt.Sprint("count:", number)
	switch c.random.IntN(3) {
	case 0:
		_, err = conn.Do("SET", key, 1)
	case 1:
		_, err = conn.Do("INCR", key)
	default:
		_ = conn.Send("MULTI")
		_ = conn.Send("INCR", key)
		_ = conn.Send("SET", fmt.Sprint("page:", number), strings.Repeat(key, 400), "EX", 5)
		_, err = redis.Values(conn.Do("EXEC"))
	}
	if k.settle(number, k.fateOf(err), c.node); err != nil {
		return err
	}
	count, err := redis.Int(conn.Do("GET", key))
	if errors.Is(err, redis.ErrNil) || k.fateOf(err) == committed && count != 1 {
		k.t.Errorf("%s acknowledged %s, and then read it as %d", c.node.name, key, count)
	}
	return err
}

func (k *cache) reconcile(ctx context.Context, conn *pgx.Conn) error {
	return k.compareRows(ctx, conn, `
		SELECT CAST(substr(name, 7) AS INTEGER) FROM cache JOIN (SELECT 1 AS time UNION SELECT 2)
		WHERE name GLOB 'count:*' AND CAST(value AS INTEGER) >= time`)
}
